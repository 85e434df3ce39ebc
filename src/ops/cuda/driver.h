#pragma once

#include <exception>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include <cuda.h>

#include "base/os/shared_library.h"

#define RUNNEL_QUOTE(text) #text
/// Looks up FUNCTION in the SharedLibrary, under the versioned name if the CUDA header defines one (such as _v2).
#define RUNNEL_FIND(LIBRARY, FUNCTION)                                                              \
    [] {                                                                                            \
        static const auto symbol =                                                                  \
            reinterpret_cast<decltype(&(FUNCTION))>((LIBRARY).find_symbol(RUNNEL_QUOTE(FUNCTION))); \
        return symbol;                                                                              \
    }()
/// Calls the driver function FUNCTION. Throws Error if the call fails.
#define RUNNEL_DRIVER(FUNCTION, ...) check_driver(#FUNCTION, RUNNEL_FIND(get_driver_library(), FUNCTION)(__VA_ARGS__))

namespace runnel::cuda {

using os::SharedLibrary;

/// The fatbin that nvcc compiles from kernels/kernels.cu; defined in kernel_image.cpp.in.
extern const void* const kernel_image;

/// Loads libcuda at run time, so that the program also starts without a driver. Throws Error if there is none.
const SharedLibrary& get_driver_library();
void check_driver(const char* function_name, CUresult result);

/// CUDA device 0, with the kernel module loaded.
class Device {
public:
    /// Throws Error if there is no GPU that can run the kernels.
    Device();
    Device(const Device&) = delete;
    Device& operator=(const Device&) = delete;

    /// Makes the device's context current on this thread, and restores the previous context on destruction.
    class ContextGuard {
    public:
        explicit ContextGuard(const Device& device);
        ~ContextGuard();
        ContextGuard(const ContextGuard&) = delete;
        ContextGuard& operator=(const ContextGuard&) = delete;

    private:
        const Device& device_;
    };

    /// Runs `release` in a ContextGuard, for use in destructors. Stores any exception for rethrow_deferred_error.
    template <typename Release>
    void run_cleanup(const Release& release) const noexcept {
        run_deferring_error([&] {
            const ContextGuard guard(*this);
            release();
        });
    }
    void rethrow_deferred_error() const {
        if (deferred_error_) std::rethrow_exception(std::exchange(deferred_error_, nullptr));
    }

    /// Returns a shared_ptr that owns `handle` and calls `destroy` through run_cleanup.
    template <typename Handle>
    auto wrap_handle(Handle handle, void (*destroy)(std::type_identity_t<Handle>)) const {
        return std::shared_ptr<std::remove_pointer_t<Handle>>(
            handle, [this, destroy](Handle owned) { run_cleanup([&] { destroy(owned); }); });
    }

    const std::string& get_name() const { return name_; }
    CUdevice get_id() const { return id_; }
    /// Returns whether programmatic dependent launch is available: a kernel may start before its predecessor ends.
    bool supports_pdl() const { return supports_pdl_; }
    int64_t query_free_bytes() const;
    /// Allocates `size` bytes of page-locked host memory, for asynchronous copies.
    std::shared_ptr<void> allocate_pinned(size_t size) const;
    CUfunction find_kernel(const char* name) const;

private:
    template <typename Call>
    void run_deferring_error(const Call& call) const noexcept {
        try {
            call();
        } catch (...) {
            deferred_error_ = std::current_exception();
        }
    }

    CUdevice id_ = 0;
    std::string name_;
    bool is_integrated_ = false;
    bool supports_pdl_ = false;
    mutable std::exception_ptr deferred_error_;
    std::shared_ptr<CUctx_st> context_;
    std::shared_ptr<CUmod_st> module_;
};

inline CUdeviceptr to_device_pointer(const void* pointer) {
    return reinterpret_cast<CUdeviceptr>(pointer);
}

}  // namespace runnel::cuda
