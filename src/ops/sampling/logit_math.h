#pragma once

#include <algorithm>
#include <limits>

// The arithmetic on single logits that the host and the GPU's sampling kernel share.
namespace runnel {

/// The logit of a token that a constraint or a filter has removed.
constexpr float masked_logit = -std::numeric_limits<float>::infinity();
/// Lower than any model logit but finite, so the token can still be sampled if all others are masked.
constexpr float suppressed_logit = -1e30F;

constexpr float clamp_logit(float logit) {
    return std::clamp(logit, float{suppressed_logit}, -suppressed_logit);
}

/// Applies the penalties for a token that occurs `count` times in the window. A masked logit stays masked.
constexpr float penalize_logit(float logit, int count, float repeat_penalty, float frequency_penalty,
                               float presence_penalty) {
    // One term is 0, which avoids a branch on the sign that would often be mispredicted.
    const float scaled = std::min(logit, 0.0F) * repeat_penalty + std::max(logit, 0.0F) / repeat_penalty;
    const float penalty = static_cast<float>(count) * frequency_penalty + presence_penalty;
    return logit == masked_logit ? logit : clamp_logit(scaled - penalty);
}

}  // namespace runnel
