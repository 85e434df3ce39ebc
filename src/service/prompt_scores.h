#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "ops/sampling/sampling_request.h"

namespace runnel {

/// The logprob and rank of each prompt token given the preceding tokens.
struct PromptScores {
    /// Returns up to max_count of the most probable tokens at `position`, in descending order of probability.
    std::span<const TokenLogprob> get_alternatives(size_t position, size_t max_count) const {
        const std::span<const TokenLogprob> alternatives = tokens[position].alternatives;
        return alternatives.first(std::min(alternatives.size(), max_count));
    }

    std::vector<ScoredToken> tokens;  ///< empty if the request was cancelled during prefill
};

}  // namespace runnel
