#pragma once

#include <span>
#include <vector>

#include "ops/sampling/logit_math.h"
#include "ops/sampling/sampling_request.h"

// Functions on one row of logits. Generation and prompt scoring share them, so their results are bit-identical.
namespace runnel {

[[noreturn]] void throw_invalid_logits();

/// Orders tokens by descending logit, then by ascending token ID.
constexpr auto is_more_likely = [](const TokenLogprob& a, const TokenLogprob& b) {
    return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
};

/// Sets `top_tokens` to the first `count` unmasked tokens in is_more_likely order, with their logits.
void select_top_k(std::span<const float> logits, size_t count, std::vector<TokenLogprob>& top_tokens);

/// Returns the 1-based rank of `token` in is_more_likely order.
int compute_rank(std::span<const float> logits, TokenId token);

/// Returns log(sum(exp(logits))), the normalizer of the log-probabilities. Throws Error if it is not finite.
double log_sum_exp(std::span<const float> logits);

/// Returns `token` with its log-probability and up to `alternative_count` most likely tokens.
GeneratedToken compute_logprobs(std::span<const float> logits, TokenId token, int alternative_count);

}  // namespace runnel
