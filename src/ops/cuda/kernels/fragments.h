#pragma once

// Register fragments of a warp's tensor-core MMA, sums[16][8] += a[16][k] . b[8][k].
//
// Lane 4 * quad + quad_lane supplies a quarter of the k values of a[quad] ("upper"), a[quad + 8] ("lower") and b[quad].
// Any quarter works if all lanes with the same quad_lane agree, so each lane loads consecutive values.

#include <array>
#include <cstdint>

namespace runnel::cuda {

template <typename Value>
using Pair = std::array<Value, 2>;

/// A lane's accumulator fragment: columns 2 * quad_lane and 2 * quad_lane + 1 of row quad, then of row quad + 8.
using Accumulator = std::array<float, 4>;

constexpr uint32_t bfloat_ones = 0x3F803F80;

/// An aligned array that one vector instruction loads or stores.
template <typename Value, int count>
struct alignas(count * sizeof(Value)) Vector : std::array<Value, count> {};

}  // namespace runnel::cuda
