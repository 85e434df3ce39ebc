#pragma once

// Operating system services that the standard library does not provide. The headers in this directory and
// base/machine.h are implemented in windows/, and in posix/ together with linux.cpp or macos.cpp.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace runnel::os {

/// Maps `size` zeroed bytes, backed on first access, in huge pages if available. Returns an empty span on failure.
std::span<std::byte> map_memory(size_t size);
void unmap_memory(std::span<std::byte> memory);
/// Returns the allocator's unused memory to the system.
void release_free_memory();
/// Makes all threads use one malloc arena, so that memory freed by one thread is reusable by the others.
void use_single_heap();

int64_t get_process_id();
/// Returns the linker's build ID of the executable or library that contains this code. Throws Error if there is none.
std::string get_build_id();

/// Returns the environment variable `name` in UTF-8, or nullopt if it is unset.
std::optional<std::string> get_env(const std::string& name);
/// Returns the user's home directory, or "." if it cannot be determined.
std::filesystem::path get_home_directory();

/// Avx2 includes FMA and F16C; Avx512 means BW, DQ and VL. Query only features of the current architecture.
enum class CpuFeature { Avx2, AvxVnni, Avx512, Avx512Vnni, NeonDotProduct, NeonI8mm };
bool has_cpu_feature(CpuFeature feature);

/// Returns the signal that requests a graceful shutdown: SIGTERM, or SIGBREAK (Ctrl-Break) on Windows.
int get_termination_signal();
/// Sets SA_RESTART on the current handler of `signal`, so that interrupted reads and writes do not fail.
void enable_syscall_restart(int signal);

/// Raises the open file limit toward `count` if necessary. Returns the smaller of `count` and the resulting limit.
size_t raise_open_file_limit(size_t count);
/// Lets `socket` bind its port right after a restart, but not while another server listens on it. Call before bind.
void enable_address_reuse(intptr_t socket);
/// Sends TCP keepalive probes after `idle_time` without traffic, and then every `interval`.
void enable_tcp_keepalive(intptr_t socket, std::chrono::seconds idle_time, std::chrono::seconds interval);

}  // namespace runnel::os
