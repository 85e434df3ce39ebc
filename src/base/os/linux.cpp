#include <algorithm>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <optional>
#include <set>
#include <vector>

#include <link.h>
#include <malloc.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/resource.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/os/os.h"

namespace runnel {
namespace {

namespace fs = std::filesystem;

/// Returns the number after the word `key` in the file, or the file's first number if `key` is empty.
std::optional<int64_t> read_number(const fs::path& path, std::string_view key = {}) {
    std::ifstream file(path);
    for (std::string word; !key.empty() && file >> word && word != key;) {
    }
    int64_t number = 0;
    return file >> number ? std::optional(number) : std::nullopt;
}

/// Returns the directories of this process's v2 cgroup and its ancestors, all of whose limits apply.
std::vector<fs::path> list_cgroup_directories(const fs::path& root) {
    std::vector<fs::path> directories{root / "sys/fs/cgroup"};
    std::ifstream file(root / "proc/self/cgroup");
    for (std::string line; std::getline(file, line);) {
        if (!line.starts_with("0::/")) continue;
        for (const fs::path& part : fs::path(line.substr(4))) directories.push_back(directories.back() / part);
    }
    return directories;
}

int count_physical_cores(const fs::path& root) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return 1;
    std::set<int64_t> cores;  // each core is identified by its first hardware thread
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        const fs::path directory = root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
        cores.insert(read_number(directory / "topology/thread_siblings_list").value_or(cpu));
    }
    return static_cast<int>(cores.size());
}

}  // namespace

int get_default_thread_count(const fs::path& root) {
    int64_t thread_count = count_physical_cores(root);
    const auto apply_quota = [&](int64_t quota, int64_t period) {
        if (quota > 0 && period > 0) thread_count = std::min(thread_count, ceil_div(quota, period));
    };
    for (const fs::path& directory : list_cgroup_directories(root)) {
        int64_t quota = 0;
        int64_t period = 0;
        std::ifstream(directory / "cpu.max") >> quota >> period;
        apply_quota(quota, period);
    }
    apply_quota(read_number(root / "sys/fs/cgroup/cpu/cpu.cfs_quota_us").value_or(0),
                read_number(root / "sys/fs/cgroup/cpu/cpu.cfs_period_us").value_or(0));
    return static_cast<int>(std::max<int64_t>(thread_count, 1));
}

int64_t query_available_memory(const fs::path& root) {
    int64_t bytes = INT64_MAX;
    if (const auto kib = read_number(root / "proc/meminfo", "MemAvailable:")) {
        bytes = (*kib + read_number(root / "proc/meminfo", "SwapFree:").value_or(0)) * 1024;
    }
    // Counts only anonymous memory against a cgroup limit, because the kernel reclaims page cache on demand.
    const auto apply_limit = [&](const fs::path& limit_file, std::string_view usage_key) {
        const fs::path stat_file = limit_file.parent_path() / "memory.stat";
        if (const auto limit = read_number(limit_file))
            bytes = std::min(bytes, *limit - read_number(stat_file, usage_key).value_or(0));
    };
    for (const fs::path& directory : list_cgroup_directories(root)) apply_limit(directory / "memory.max", "anon");
    apply_limit(root / "sys/fs/cgroup/memory/memory.limit_in_bytes", "total_rss");
    return std::max<int64_t>(std::min(bytes, query_available_address_space(root).value_or(bytes)), 0);
}

std::optional<int64_t> query_available_address_space(const fs::path& root) {
    std::optional<int64_t> bytes;
    for (const auto& [resource, usage_key] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
        rlimit limit{};
        if (getrlimit(resource, &limit) != 0 || limit.rlim_cur >= INT64_MAX) continue;
        const int64_t used_bytes = read_number(root / "proc/self/status", usage_key).value_or(0) * 1024;
        bytes = std::min(bytes.value_or(INT64_MAX), static_cast<int64_t>(limit.rlim_cur) - used_bytes);
    }
    if (bytes) *bytes += static_cast<int64_t>(mallinfo2().fordblks);  // free heap blocks are mapped but reusable
    return bytes;
}

namespace os {
namespace {

std::string find_build_id(std::string_view notes, size_t alignment) {
    for (ElfW(Nhdr) note{}; notes.size() >= sizeof note;) {
        std::memcpy(&note, notes.data(), sizeof note);
        const size_t descriptor_offset = round_up(sizeof note + note.n_namesz, alignment);
        if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof note).starts_with(ELF_NOTE_GNU))
            return std::string(notes.substr(descriptor_offset, note.n_descsz));
        notes.remove_prefix(std::min(round_up(descriptor_offset + note.n_descsz, alignment), notes.size()));
    }
    return "";
}

}  // namespace

void release_free_memory() {
    malloc_trim(0);
}

void use_single_heap() {
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MXFAST, 0);  // fastbins would consolidate millions of blocks at once under the heap lock
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 8 << 20);
}

std::string get_build_id() {
    dl_phdr_info own_module{};
    const auto match_own_module = [](dl_phdr_info* object, size_t /*size*/, void* result) {
        const uintptr_t code_offset = reinterpret_cast<uintptr_t>(&find_build_id) - object->dlpi_addr;
        for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
            if (segment.p_type != PT_LOAD || code_offset - segment.p_vaddr >= segment.p_memsz) continue;
            *static_cast<dl_phdr_info*>(result) = *object;
            return 1;
        }
        return 0;
    };
    dl_iterate_phdr(match_own_module, &own_module);
    for (const ElfW(Phdr) & segment : std::span(own_module.dlpi_phdr, own_module.dlpi_phnum)) {
        if (segment.p_type != PT_NOTE) continue;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as integers
        const std::string_view notes(reinterpret_cast<const char*>(own_module.dlpi_addr + segment.p_vaddr),
                                     segment.p_memsz);
        if (std::string id = find_build_id(notes, std::max<size_t>(segment.p_align, 4)); !id.empty()) return id;
    }
    throw_error("this executable has no build ID; link it with --build-id");
}

#if defined(__aarch64__)
bool has_cpu_feature(CpuFeature feature) {
    if (feature == CpuFeature::NeonDotProduct) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
    return (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
}
#endif

}  // namespace os
}  // namespace runnel
