#pragma once

#include <array>
#include <cmath>
#include <numeric>
#include <span>

#include "ops/weights.h"

namespace runnel::cpu {

/// Returns the mean of term(x[i]). The 16 interleaved partial sums let the loop vectorize without reassociation.
template <typename Term>
float compute_mean(std::span<const float> x, const Term& term) {
    std::array<float, 16> partial_sums{};
    size_t i = 0;
    for (; i + partial_sums.size() <= x.size(); i += partial_sums.size()) {
#pragma GCC unroll 1
        for (size_t j = 0; j < partial_sums.size(); ++j) partial_sums[j] += term(x[i + j]);
    }
    for (; i < x.size(); ++i) partial_sums[0] += term(x[i]);
    return std::accumulate(partial_sums.begin(), partial_sums.end(), 0.0F) / static_cast<float>(x.size());
}

inline float compute_rms_scale(std::span<const float> x, const RmsNorm& norm) {
    return 1 / std::sqrt(compute_mean(x, [](float v) { return v * v; }) + norm.epsilon);
}

/// `out` may alias `x`.
inline void apply_norm_weight(std::span<const float> x, float scale, const float* weight, float* out) {
    for (size_t i = 0; i < x.size(); ++i) out[i] = x[i] * scale * weight[i];
}

}  // namespace runnel::cpu
