#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/token.h"

namespace runnel {

enum class SamplerKind : uint8_t { Penalties, Dry, TopNSigma, TopK, TypicalP, TopP, MinP, Xtc, Temperature };

/// Lists each sampler at most once. An omitted sampler is disabled.
using SamplerOrder = std::vector<SamplerKind>;

/// The DRY ("don't repeat yourself") sampler. A token that would extend a repetition of n >= allowed_length tokens has
/// multiplier * base^(n - allowed_length) subtracted from its logit.
struct DryOptions {
    static constexpr int max_length = 1024;  ///< longer repetitions are clamped to this length
    static constexpr size_t max_breakers = 128;
    static constexpr size_t max_breaker_bytes = 1024;  ///< total over all breakers

    float multiplier = 0;
    float base = 1.75F;
    int allowed_length = 2;
    int last_n = 64;  ///< lookback in tokens, including the prompt; -1 means all
    /// A repetition starts after the token in which the last breaker ends. Tokens that contain one are not penalized.
    std::vector<std::string> breakers{"\n", ":", "\"", "*"};
};

/// The XTC ("exclude top choices") sampler: of the tokens with probability >= `threshold`, keeps only the least likely.
struct XtcOptions {
    float probability = 0;  ///< the probability that the sampler is applied at a position
    float threshold = 0.1F;
};

/// logit_bias is applied first, then the samplers in `order`. The default order is llama.cpp's.
struct SamplingOptions {
    float temperature = 1;  ///< <= 0 selects greedy decoding
    int top_k = 0;          ///< <= 0 disables the sampler
    float top_p = 1;
    float min_p = 0;
    float typical_p = 1;
    float top_n_sigma = -1;  ///< <= 0 disables the sampler
    float repeat_penalty = 1;
    float frequency_penalty = 0;
    float presence_penalty = 0;
    int repeat_last_n = 64;  ///< penalty lookback in tokens, including the prompt; -1 means all
    DryOptions dry;
    XtcOptions xtc;
    SamplerOrder order{SamplerKind::Penalties, SamplerKind::Dry,      SamplerKind::TopNSigma,
                       SamplerKind::TopK,      SamplerKind::TypicalP, SamplerKind::TopP,
                       SamplerKind::MinP,      SamplerKind::Xtc,      SamplerKind::Temperature};
    std::vector<std::pair<TokenId, float>> logit_bias;
    uint64_t seed = 0;  ///< each random draw depends only on the seed and the token's position
};

}  // namespace runnel
