#pragma once

#include <cstddef>
#include <string>

namespace emulator {

struct HostKernel {
    const char* name;
    int thread_count;
    size_t argument_bytes;
    void (*run)(const void* arguments);
};

bool add_kernel(HostKernel kernel);
/// Returns null if no kernel is registered as `name`.
HostKernel* find_kernel(const std::string& name);

}  // namespace emulator
