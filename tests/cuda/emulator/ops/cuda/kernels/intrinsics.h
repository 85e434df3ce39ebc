#pragma once

// Precedes the header of the same name in src/ on the include path, so that the kernels compile for the host.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <utility>

#include "base/half.h"
#include "gpu.h"
#include "instructions.h"
#include "kernel_table.h"
#include "ops/cuda/kernels/fragments.h"

#define RUNNEL_KERNEL(NAME, ...)                                                                                  \
    const bool NAME##_is_registered = emulator::add_kernel(                                                       \
        {#NAME, kernel::NAME.thread_count, sizeof(decltype(kernel::NAME)::Arguments), [](const void* arguments) { \
             __VA_ARGS__(*static_cast<const decltype(kernel::NAME)::Arguments*>(arguments));                      \
         }});

#define RUNNEL_DEVICE inline

namespace runnel::cuda {

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names
inline const emulator::Index& threadIdx = emulator::current_thread;
inline const emulator::Index& blockIdx = emulator::current_block;

using std::max;
using std::min;

inline void __syncthreads() {
    emulator::wait_at_barrier();
}

inline void __threadfence() {}

inline int __any_sync(unsigned /*member_mask*/, bool predicate) {
    return static_cast<int>(emulator::execute_in_warp(emulator::vote_any, {predicate ? 1U : 0U})[0]);
}

template <typename Value>
Value __shfl_sync(unsigned /*member_mask*/, Value value, int source_lane) {
    emulator::Operands operands{0, 0, static_cast<uint32_t>(source_lane)};
    std::memcpy(operands.data(), &value, sizeof value);
    std::memcpy(&value, emulator::execute_in_warp(emulator::shuffle, operands).data(), sizeof value);
    return value;
}

template <typename Value>
Value __shfl_xor_sync(unsigned member_mask, Value value, int mask) {
    return __shfl_sync(member_mask, value, static_cast<int>(threadIdx.x % emulator::lane_count) ^ mask);
}

template <typename Value>
Value __ldcg(const Value* address) {
    return *address;
}

inline uint32_t __float_as_uint(float value) {
    return std::bit_cast<uint32_t>(value);
}

inline float __uint_as_float(uint32_t bits) {
    return std::bit_cast<float>(bits);
}

inline int __float2int_rn(float value) {
    return static_cast<int>(std::lrint(value));
}

template <typename Value>
Value atomicAdd(Value* address, Value value) {
    return std::exchange(*address, *address + value);
}

inline unsigned atomicInc(unsigned* address, unsigned max_value) {
    return std::exchange(*address, *address >= max_value ? 0 : *address + 1);
}

inline void atomicMax(unsigned long long* address, unsigned long long value) {
    *address = std::max(*address, value);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

inline void sincospif(float angle_over_pi, float* sine, float* cosine) {
    *sine = static_cast<float>(std::sin(std::numbers::pi * angle_over_pi));
    *cosine = static_cast<float>(std::cos(std::numbers::pi * angle_over_pi));
}

template <typename Storage>
Storage& get_shared_storage() {
    return *reinterpret_cast<Storage*>(emulator::get_shared_memory(sizeof(Storage)));
}

inline void await_inputs() {
    emulator::mark_inputs_awaited();
}

/// Reads the byte, so that an address outside the weights causes a fault.
inline void prefetch_to_l2(const void* address) {
    [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

inline void copy_async(void* shared, const void* global) {
    emulator::start_copy(shared, global);
}

inline void commit_copies() {
    emulator::commit_copies();
}

template <int pending_count>
void await_copies() {
    emulator::await_copies(pending_count);
}

inline void prefetch_range_to_l2(const void* address, int size) {
    if ((std::bit_cast<uintptr_t>(address) | size) % 16 != 0)
        emulator::report_violation("a prefetch is not aligned to 16 bytes");
    emulator::Gpu::get_instance().check_range(address, size);
}

inline float approximate_exp2(float x) {
    return std::exp2(x);
}

inline float convert_half(uint16_t half) {
    return half_to_float(half);
}

inline uint32_t pack_half2(float first, float second) {
    return float_to_half(first) | uint32_t{float_to_half(second)} << 16;
}

inline uint32_t pack_bfloat2(float first, float second) {
    return float_to_bfloat(first) | uint32_t{float_to_bfloat(second)} << 16;
}

inline uint32_t add_bfloat2(uint32_t a, uint32_t b) {
    return pack_bfloat2(bfloat_to_float(a) + bfloat_to_float(b), bfloat_to_float(a >> 16) + bfloat_to_float(b >> 16));
}

template <typename Value>
void execute_mma(emulator::WarpInstruction mma, Accumulator& sums, Pair<Value> upper, Pair<Value> lower,
                 Pair<Value> b) {
    const std::array registers{upper[0], lower[0], upper[1], lower[1], b[0], b[1]};
    emulator::Operands operands;
    std::memcpy(operands.data(), sums.data(), sizeof sums);
    std::memcpy(&operands[sums.size()], registers.data(), sizeof registers);
    std::memcpy(sums.data(), emulator::execute_in_warp(mma, operands).data(), sizeof sums);
}

inline void mma_tf32(Accumulator& sums, Pair<float> upper, Pair<float> lower, Pair<float> b) {
    execute_mma(emulator::emulate_mma_tf32, sums, upper, lower, b);
}

inline void mma_bf16(Accumulator& sums, Pair<uint32_t> upper, Pair<uint32_t> lower, Pair<uint32_t> b) {
    execute_mma(emulator::emulate_mma_bf16, sums, upper, lower, b);
}

inline void mma_f16(Accumulator& sums, Pair<uint32_t> upper, Pair<uint32_t> lower, Pair<uint32_t> b) {
    execute_mma(emulator::emulate_mma_f16, sums, upper, lower, b);
}

}  // namespace runnel::cuda
