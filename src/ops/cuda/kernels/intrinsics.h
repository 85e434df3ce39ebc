#pragma once

// All GPU-specific code that the kernels use. The tests replace this header with a host emulation.

#include <cstdint>

#include "ops/cuda/kernels/fragments.h"

/// Defines the entry point of kernel::NAME.
#define RUNNEL_KERNEL(NAME, ...)                                                                            \
    extern "C" __global__ void __launch_bounds__(kernel::NAME.thread_count, kernel::NAME.min_blocks_per_sm) \
        NAME(const __grid_constant__ decltype(kernel::NAME)::Arguments arguments) {                         \
        __VA_ARGS__(arguments);                                                                             \
    }

#define RUNNEL_DEVICE __device__ __forceinline__

namespace runnel::cuda {

/// Returns the block's shared memory. A kernel must use only one Storage type.
template <typename Storage>
RUNNEL_DEVICE Storage& get_shared_storage() {
    __shared__ Storage storage;
    return storage;
}

/// Waits for the previous kernel, which on sm_90 and later may still be running (programmatic dependent launch). Every
/// thread must call this function, and until then may read only weights and staged tables.
RUNNEL_DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

RUNNEL_DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

/// Starts a copy of 16 bytes from global to shared memory.
RUNNEL_DEVICE void copy_async(void* shared, const void* global) {
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
        "l"(__cvta_generic_to_global(global))
        : "memory");
}

/// Commits the thread's copies since the last call as one group, which may be empty.
RUNNEL_DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all of the thread's copy groups except the latest `pending_count`.
template <int pending_count>
RUNNEL_DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending_count) : "memory");
}

/// `address` and `size` must be multiples of 16 bytes. Has no effect before sm_90.
RUNNEL_DEVICE void prefetch_range_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] int size) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(address)), "r"(size));
#endif
}

/// Returns 2^x with a relative error of 2^-22.
RUNNEL_DEVICE float approximate_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

RUNNEL_DEVICE float convert_half(uint16_t half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

/// pack_half2 and pack_bfloat2 put `first` in the low 16 bits.
RUNNEL_DEVICE uint32_t pack_half2(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

RUNNEL_DEVICE uint32_t pack_bfloat2(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

RUNNEL_DEVICE uint32_t add_bfloat2(uint32_t a, uint32_t b) {
    uint32_t sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(bfloat_ones), "r"(b));
    return sum;
}

/// TF32 uses only the 11 most significant bits of each operand's significand.
RUNNEL_DEVICE void mma_tf32(Accumulator& sums, Pair<float> upper, Pair<float> lower, Pair<float> b) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(upper[0])), "r"(__float_as_uint(lower[0])), "r"(__float_as_uint(upper[1])),
          "r"(__float_as_uint(lower[1])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

RUNNEL_DEVICE void mma_bf16(Accumulator& sums, Pair<uint32_t> upper, Pair<uint32_t> lower, Pair<uint32_t> b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
}

RUNNEL_DEVICE void mma_f16(Accumulator& sums, Pair<uint32_t> upper, Pair<uint32_t> lower, Pair<uint32_t> b) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(b[0]), "r"(b[1]));
}

}  // namespace runnel::cuda
