#pragma once

#include "ops/cpu/kernels/vectors.h"

namespace runnel::cpu {

/// Returns e^x with a relative error of about 1e-7: exactly 1 at 0, exactly 0 below -86, and finite above 88.
template <typename Isa>
RUNNEL_INLINE typename Isa::Float compute_exp(typename Isa::Float x) {
    using Float = typename Isa::Float;
    using Word = typename Isa::Word;
    const Float clamped = x > 88.0F ? splat<Isa>(88) : x;
    // x = n ln 2 + r, with ln 2 in two parts so that n ln 2 is exact.
    const Float shifted = Isa::fma(clamped, splat<Isa>(1.44269504F), splat<Isa>(rounding_shift));
    const Float n = shifted - rounding_shift;
    const Float r = Isa::fma(n, splat<Isa>(2.12194440e-4F), Isa::fma(n, splat<Isa>(-0.693359375F), clamped));
    constexpr float taylor[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    Float series = splat<Isa>(1.0F / 720);
    for (const float coefficient : taylor) series = Isa::fma(series, r, splat<Isa>(coefficient));
    const auto result = bit_cast_to<Float>(bit_cast_to<Word>(series) + (bit_cast_to<Word>(shifted) << 23));
    return x < -86.0F ? Float{} : result;
}

template <typename Isa>
void apply_swiglu(float* values, const float* gate, int count) {
    using Float = typename Isa::Float;
    for (int i = 0; i < count; i += Isa::lane_count) {
        const auto x = load<Float>(gate + i);
        store(values + i, load<Float>(values + i) * (x / (1.0F + compute_exp<Isa>(-x))));
    }
}

/// Uses the identity 0.5 x (1 + tanh u) = x / (1 + e^-2u).
template <typename Isa>
void apply_gelu_tanh(float* values, int count) {
    using Float = typename Isa::Float;
    for (int i = 0; i < count; i += Isa::lane_count) {
        const auto x = load<Float>(values + i);
        const Float minus_2u = -1.59576912F * x * Isa::fma(x * x, splat<Isa>(0.044715F), splat<Isa>(1));
        store(values + i, x / (1.0F + compute_exp<Isa>(minus_2u)));
    }
}

template <typename Isa>
int stream_bytes(const std::byte* bytes, size_t size) {
    typename Isa::Word sums{};
    constexpr size_t stream_count = 4;
    for (size_t offset = 0; offset < size / stream_count; offset += cache_line_bytes) {
        for (size_t stream = 0; stream < stream_count; ++stream) {
            const std::byte* const line = bytes + size / stream_count * stream + offset;
            prefetch(line, stream_prefetch_distance);
            for (size_t line_offset = 0; line_offset < cache_line_bytes; line_offset += sizeof sums)
                sums += load<typename Isa::Word>(line + line_offset);
        }
    }
    uint32_t total = 0;
    for (int lane = 0; lane < Isa::lane_count; ++lane) total += sums[lane];
    return static_cast<int>(total);
}

}  // namespace runnel::cpu
