#include "kernel_table.h"

#include <map>

#include "ops/cuda/kernels/kernels.cu"

namespace emulator {
namespace {

std::map<std::string, HostKernel>& get_kernel_table() {
    static std::map<std::string, HostKernel> table;
    return table;
}

}  // namespace

bool add_kernel(HostKernel kernel) {
    return get_kernel_table().emplace(kernel.name, kernel).second;
}

HostKernel* find_kernel(const std::string& name) {
    const auto it = get_kernel_table().find(name);
    return it != get_kernel_table().end() ? &it->second : nullptr;
}

}  // namespace emulator
