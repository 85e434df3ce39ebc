#include <algorithm>
#include <csignal>
#include <vector>

#include <malloc.h>

#include "base/error.h"
#include "base/machine.h"
#include "base/os/os.h"
#include "base/os/windows/api.h"

// Must be included after winsock2.h.
#include <mstcpip.h>

namespace runnel {

/// Counts only the process's processor group, which has at most 64 hardware threads.
int get_default_thread_count(const std::filesystem::path& /*root*/) {
    DWORD bytes = 0;
    GetLogicalProcessorInformation(nullptr, &bytes);
    std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> entries(bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
    GetLogicalProcessorInformation(entries.data(), &bytes);
    DWORD_PTR process_mask = 0;
    DWORD_PTR system_mask = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &process_mask, &system_mask);
    const auto core_count = std::ranges::count_if(entries, [process_mask](const auto& entry) {
        return entry.Relationship == RelationProcessorCore &&
               (process_mask == 0 || (entry.ProcessorMask & process_mask) != 0);
    });
    return std::max(static_cast<int>(core_count), 1);
}

/// Returns the bytes that can still be committed, in physical memory or in the paging file.
int64_t query_available_memory(const std::filesystem::path& /*root*/) {
    MEMORYSTATUSEX memory{.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);
    return static_cast<int64_t>(std::max(memory.ullAvailPhys, memory.ullAvailPageFile));
}

std::optional<int64_t> query_available_address_space(const std::filesystem::path& /*root*/) {
    return std::nullopt;
}

namespace os {

std::span<std::byte> map_memory(size_t size) {
    void* const start = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    return {static_cast<std::byte*>(start), start != nullptr ? size : 0};
}

void unmap_memory(std::span<std::byte> memory) {
    VirtualFree(memory.data(), 0, MEM_RELEASE);
}

void release_free_memory() {
    _heapmin();
}

void use_single_heap() {}  // all threads already share one heap

int64_t get_process_id() {
    return GetCurrentProcessId();
}

/// Reads the module's CodeView debug record, which holds a 4-byte signature and then the 16-byte build ID.
std::string get_build_id() {
    HMODULE own_module = nullptr;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                       reinterpret_cast<LPCWSTR>(&get_build_id), &own_module);
    const auto* const base = reinterpret_cast<const char*>(own_module);
    const auto& dos_header = *reinterpret_cast<const IMAGE_DOS_HEADER*>(base);
    const auto& headers = *reinterpret_cast<const IMAGE_NT_HEADERS*>(base + dos_header.e_lfanew);
    const IMAGE_DATA_DIRECTORY debug = headers.OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_DEBUG];
    const auto* const debug_entries = reinterpret_cast<const IMAGE_DEBUG_DIRECTORY*>(base + debug.VirtualAddress);
    for (const IMAGE_DEBUG_DIRECTORY& entry : std::span(debug_entries, debug.Size / sizeof *debug_entries)) {
        if (entry.Type == IMAGE_DEBUG_TYPE_CODEVIEW) return {base + entry.AddressOfRawData + 4, 16};
    }
    throw_error("this executable has no build ID; link it with --build-id");
}

std::optional<std::string> get_env(const std::string& name) {
    const wchar_t* const value = _wgetenv(to_utf16(name).c_str());
    return value != nullptr ? std::optional(to_utf8(value)) : std::nullopt;
}

/// Ignores HOME, as huggingface_hub does on Windows.
std::filesystem::path get_home_directory() {
    return get_env("USERPROFILE").value_or(".");
}

int get_termination_signal() {
    return SIGBREAK;
}

void enable_syscall_restart(int /*signal*/) {}  // signal handlers run on a separate thread

size_t raise_open_file_limit(size_t count) {
    return count;
}

/// Does nothing, because SO_REUSEADDR on Windows would let two servers bind the same port.
void enable_address_reuse(intptr_t /*socket*/) {}

void enable_tcp_keepalive(intptr_t socket, std::chrono::seconds idle_time, std::chrono::seconds interval) {
    tcp_keepalive options{.onoff = 1,
                          .keepalivetime = static_cast<ULONG>(idle_time.count() * 1000),
                          .keepaliveinterval = static_cast<ULONG>(interval.count() * 1000)};
    DWORD returned_bytes = 0;
    WSAIoctl(socket, SIO_KEEPALIVE_VALS, &options, sizeof options, nullptr, 0, &returned_bytes, nullptr, nullptr);
}

}  // namespace os
}  // namespace runnel
