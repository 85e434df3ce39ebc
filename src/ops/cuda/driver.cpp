#include "ops/cuda/driver.h"

#include <algorithm>
#include <array>
#include <format>

#include "base/error.h"
#include "base/machine.h"

namespace runnel::cuda {
namespace {

int get_attribute(CUdevice device, CUdevice_attribute attribute) {
    int value = 0;
    RUNNEL_DRIVER(cuDeviceGetAttribute, &value, attribute, device);
    return value;
}

std::string format_version(int version) {
    return std::format("{}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

const SharedLibrary& get_driver_library() try {
    static const SharedLibrary library("libcuda.so.1");
    return library;
} catch (const Error& error) {
    throw_error("no NVIDIA driver was found ({})", error.what());
}

void check_driver(const char* function_name, CUresult result) {
    if (result == CUDA_SUCCESS) return;
    const char* description = nullptr;
    if (RUNNEL_FIND(get_driver_library(), cuGetErrorString)(result, &description) != CUDA_SUCCESS)
        description = "unknown error";
    throw_error("{} failed: {} (CUDA error {})", function_name, description, static_cast<int>(result));
}

Device::Device() {
    RUNNEL_DRIVER(cuInit, 0);
    int version = 0;
    RUNNEL_DRIVER(cuDriverGetVersion, &version);
    if (version / 1000 < CUDA_VERSION / 1000) {
        throw_error("the NVIDIA driver supports CUDA {}, and this build needs {}", format_version(version),
                    CUDA_VERSION / 1000);
    }
    RUNNEL_DRIVER(cuDeviceGet, &id_, 0);
    std::array<char, 256> name{};
    RUNNEL_DRIVER(cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, id_);
    name_ = name.data();
    const int major = get_attribute(id_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    const int minor = get_attribute(id_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    if (major < 8) throw_error("{} has compute capability {}.{}; Runnel needs 8.0 or more", name_, major, minor);
    is_integrated_ = get_attribute(id_, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0;
    supports_pdl_ = major >= 9 && version >= 12030;  // graphs need CUDA 12.3 for PDL

    CUcontext context = nullptr;
    RUNNEL_DRIVER(cuDevicePrimaryCtxRetain, &context, id_);
    context_.reset(
        context, [this](CUcontext) { run_deferring_error([this] { RUNNEL_DRIVER(cuDevicePrimaryCtxRelease, id_); }); });
    const ContextGuard guard(*this);
    CUmodule module = nullptr;
    const CUresult load_result = RUNNEL_FIND(get_driver_library(), cuModuleLoadData)(&module, kernel_image);
    if (load_result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
        throw_error(
            "this build has only PTX for compute capability {}.{}, and a driver for CUDA {} cannot compile PTX from "
            "toolkit {}; update the driver, or build with -DRUNNEL_CUDA_ARCHITECTURES={}{}",
            major, minor, format_version(version), format_version(CUDA_VERSION), major, minor);
    }
    check_driver("cuModuleLoadData", load_result);
    module_ = wrap_handle(module, [](CUmodule loaded) { RUNNEL_DRIVER(cuModuleUnload, loaded); });
}

Device::ContextGuard::ContextGuard(const Device& device) : device_(device) {
    RUNNEL_DRIVER(cuCtxPushCurrent, device.context_.get());
}

Device::ContextGuard::~ContextGuard() {
    CUcontext popped = nullptr;
    device_.run_deferring_error([&] { RUNNEL_DRIVER(cuCtxPopCurrent, &popped); });
}

/// An integrated GPU shares the host's memory, and its driver counts the operating system's page cache as used.
int64_t Device::query_free_bytes() const {
    const ContextGuard guard(*this);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    RUNNEL_DRIVER(cuMemGetInfo, &free_bytes, &total_bytes);
    return static_cast<int64_t>(is_integrated_ ? std::clamp<size_t>(query_available_memory(), free_bytes, total_bytes)
                                               : free_bytes);
}

std::shared_ptr<void> Device::allocate_pinned(size_t size) const {
    const ContextGuard guard(*this);
    void* bytes = nullptr;
    RUNNEL_DRIVER(cuMemAllocHost, &bytes, size);
    return wrap_handle(bytes, [](void* pinned) { RUNNEL_DRIVER(cuMemFreeHost, pinned); });
}

CUfunction Device::find_kernel(const char* name) const {
    const ContextGuard guard(*this);
    CUfunction function = nullptr;
    RUNNEL_DRIVER(cuModuleGetFunction, &function, module_.get(), name);
    return function;
}

}  // namespace runnel::cuda
