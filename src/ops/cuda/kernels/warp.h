#pragma once

// Thread indices, warp reductions and F16 helpers. A reduction returns a bit-identical result in every lane.

#include "base/half.h"
#include "ops/cuda/kernels/arguments.h"
#include "ops/cuda/kernels/intrinsics.h"

namespace runnel::cuda {

constexpr unsigned full_mask = 0xFFFFFFFF;
constexpr int warps_per_block = threads_per_block / warp_size;

RUNNEL_DEVICE int get_thread_id() {
    return static_cast<int>(threadIdx.x);
}

RUNNEL_DEVICE int get_block_id() {
    return static_cast<int>(blockIdx.x);
}

/// get_global_id() and get_global_warp_id() require blocks of threads_per_block threads.
RUNNEL_DEVICE int64_t get_global_id() {
    return int64_t{get_block_id()} * threads_per_block + get_thread_id();
}

RUNNEL_DEVICE int get_warp_id() {
    return static_cast<int>(threadIdx.x / warp_size);
}

RUNNEL_DEVICE int get_global_warp_id() {
    return get_block_id() * warps_per_block + get_warp_id();
}

RUNNEL_DEVICE int get_lane_id() {
    return static_cast<int>(threadIdx.x % warp_size);
}

RUNNEL_DEVICE int get_quad() {
    return get_lane_id() / 4;
}

RUNNEL_DEVICE int get_quad_lane() {
    return get_lane_id() % 4;
}

/// Returns the sum of `value` over each aligned group of `lane_count` lanes.
template <int lane_count = warp_size>
RUNNEL_DEVICE float warp_reduce_sum(float value) {
#pragma unroll
    for (int distance = 1; distance < lane_count; distance *= 2) value += __shfl_xor_sync(full_mask, value, distance);
    return value;
}

template <int lane_count = warp_size, typename Value>
RUNNEL_DEVICE Value warp_reduce_max(Value value) {
#pragma unroll
    for (int distance = 1; distance < lane_count; distance *= 2) {
        value = max(value, __shfl_xor_sync(full_mask, value, distance));
    }
    return value;
}

/// Requires blocks of threads_per_block threads, and a kernel that uses no other shared memory.
RUNNEL_DEVICE float block_reduce_sum(float value) {
    auto& sums = get_shared_storage<std::array<float, warps_per_block>>();
    value = warp_reduce_sum(value);
    __syncthreads();
    if (get_lane_id() == 0) sums[get_warp_id()] = value;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < warps_per_block; ++warp) sum += sums[warp];
    return sum;
}

/// Returns a key that orders by `value` and then by `tie_breaker`. The key is nonzero unless `value` is NaN.
RUNNEL_DEVICE unsigned long long make_sort_key(float value, uint32_t tie_breaker) {
    const uint32_t bits = __float_as_uint(value);
    return static_cast<unsigned long long>(bits >> 31 != 0 ? ~bits : bits | 0x80000000U) << 32 | tie_breaker;
}

template <typename Value>
RUNNEL_DEVICE Value load(const void* address) {
    return *static_cast<const Value*>(address);
}

RUNNEL_DEVICE float round_to_tf32(float value) {
    return __uint_as_float((__float_as_uint(value) + 0x1000) & 0xFFFFE000);
}

/// Two floats, each split into a high and a low TF32 term, which together have 22 significant bits.
struct SplitTf32Pair {
    RUNNEL_DEVICE SplitTf32Pair(float first, float second)
        : high{round_to_tf32(first), round_to_tf32(second)}, low{first - high[0], second - high[1]} {}

    Pair<float> high;
    Pair<float> low;
};

RUNNEL_DEVICE float compute_rms_scale(float square_sum, int size, float epsilon) {
    return 1 / sqrtf(square_sum / static_cast<float>(size) + epsilon);
}

/// A power of two that scales `max_magnitude` into [2^14, 2^15), which leaves the widest F16 range for smaller values.
struct HalfRangeScale {
    RUNNEL_DEVICE explicit HalfRangeScale(float max_magnitude) {
        const uint32_t exponent = max(__float_as_uint(max_magnitude) >> 23, 15U);
        factor = __uint_as_float((268 - exponent) << 23);
        inverse = __uint_as_float((exponent - 14) << 23);
    }

    float factor;
    float inverse;
};

RUNNEL_DEVICE Pair<float> unpack_half2(uint32_t pair) {
    return {convert_half(static_cast<uint16_t>(pair)), convert_half(static_cast<uint16_t>(pair >> 16))};
}

/// Splits two floats within the F16 range into packed F16 values and packed rounding errors (22 significant bits).
RUNNEL_DEVICE Pair<uint32_t> split_into_half2(float first, float second) {
    const uint32_t high = pack_half2(first, second);
    const Pair<float> rounded = unpack_half2(high);
    return {high, pack_half2(first - rounded[0], second - rounded[1])};
}

/// Rounds to F16 and clamps to the finite range, because infinity times a zero weight would be NaN.
RUNNEL_DEVICE uint32_t pack_clamped_half2(float first, float second) {
    constexpr float max_magnitude = max_half;
    return pack_half2(min(max(first, -max_magnitude), max_magnitude), min(max(second, -max_magnitude), max_magnitude));
}

}  // namespace runnel::cuda
