#include <algorithm>
#include <cstring>

#include <dlfcn.h>
#include <mach-o/loader.h>
#include <mach/mach.h>
#include <malloc/malloc.h>
#include <sys/sysctl.h>

#include "base/error.h"
#include "base/machine.h"
#include "base/os/os.h"

namespace runnel {
namespace {

/// Returns the sysctl value `name`, or 0 if it is unknown. A 32-bit value fills the low half.
int64_t read_sysctl(const char* name) {
    int64_t number = 0;
    size_t size = sizeof number;
    return sysctlbyname(name, &number, &size, nullptr, 0) == 0 ? number : 0;
}

}  // namespace

/// Counts only the performance cores.
int get_default_thread_count(const std::filesystem::path& /*root*/) {
    return std::max(static_cast<int>(read_sysctl("hw.perflevel0.physicalcpu")), 1);
}

/// Counts all non-wired memory as available, since macOS can compress it or move it to swap files that grow on demand.
int64_t query_available_memory(const std::filesystem::path& /*root*/) {
    static const host_t host = mach_host_self();
    vm_statistics64_data_t pages{};
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count);
    return read_sysctl("hw.memsize") - pages.wire_count * read_sysctl("hw.pagesize");
}

std::optional<int64_t> query_available_address_space(const std::filesystem::path& /*root*/) {
    return std::nullopt;
}

namespace os {

void release_free_memory() {
    malloc_zone_pressure_relief(nullptr, 0);
}

void use_single_heap() {}  // the macOS allocator has no per-thread heaps

std::string get_build_id() {
    Dl_info own_module{};
    dladdr(reinterpret_cast<const void*>(&read_sysctl), &own_module);
    const auto* const header = static_cast<const mach_header_64*>(own_module.dli_fbase);
    const auto* cursor = reinterpret_cast<const char*>(header + 1);
    for (uint32_t i = 0; i < header->ncmds; ++i) {
        load_command command{};
        std::memcpy(&command, cursor, sizeof command);
        if (command.cmd == LC_UUID) return {cursor + sizeof command, cursor + sizeof(uuid_command)};
        cursor += command.cmdsize;
    }
    throw_error("this executable has no LC_UUID load command to use as a build ID");
}

bool has_cpu_feature(CpuFeature feature) {
    const bool is_dot_product = feature == CpuFeature::NeonDotProduct;
    return read_sysctl(is_dot_product ? "hw.optional.arm.FEAT_DotProd" : "hw.optional.arm.FEAT_I8MM") != 0;
}

}  // namespace os
}  // namespace runnel
