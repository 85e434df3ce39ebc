#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/token_constraint.h"
#include "ops/sampling/sampling_options.h"

namespace runnel {

/// The arguments for sampling one token, other than its logits. Owns nothing.
struct SamplingRequest {
    const SamplingOptions* options = nullptr;
    std::span<const TokenId> context = {};  ///< all preceding tokens; their count is the token's position
    bool ignore_eos = false;
    std::optional<int> top_logprobs = {};
    TokenConstraint* constraint = nullptr;
};

/// A raw log-probability, before logit bias, penalties, temperature and constraints. Always finite.
struct TokenLogprob {
    TokenId token = 0;
    float logprob = 0;
};

struct GeneratedToken {
    TokenId token = 0;
    float logprob = 0;
    std::vector<TokenLogprob> alternatives;  ///< most likely first
};

/// A prompt token with its probability given the preceding tokens. The first token has only its ID.
struct ScoredToken {
    TokenId id = 0;
    float logprob = 0;
    int rank = 0;                                 ///< 1 for the most probable token
    std::vector<TokenLogprob> alternatives = {};  ///< most likely first
};

}  // namespace runnel
