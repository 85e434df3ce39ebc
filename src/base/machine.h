#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace runnel {

/// Returns the physical cores in the affinity mask, capped by the cgroup CPU quota. `root` contains /sys and /proc.
int get_default_thread_count(const std::filesystem::path& root = "/");

/// Returns the bytes that the process can still allocate: the minimum of the system, cgroup and rlimit allowances.
int64_t query_available_memory(const std::filesystem::path& root = "/");

/// Returns the bytes left under the process's rlimits, if any. These also count untouched memory, such as stacks.
std::optional<int64_t> query_available_address_space(const std::filesystem::path& root = "/");

}  // namespace runnel
