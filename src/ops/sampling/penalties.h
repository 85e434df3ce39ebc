#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "ops/sampling/sampling_options.h"

// Penalties for tokens that would repeat parts of `context`. A masked token stays masked.
namespace runnel {

/// Applies the repeat, frequency and presence penalties. Keeps only scratch between calls.
class RepeatPenalty {
public:
    void apply(std::span<float> logits, std::span<const TokenId> context, const SamplingOptions& options);

private:
    std::vector<int> counts_;  ///< indexed by token; all 0 between calls
    std::vector<TokenId> distinct_;
};

/// Applies the DRY penalty, in time linear in the window length. Keeps only scratch between calls.
class DryPenalty {
public:
    using PieceLookup = std::function<std::string_view(TokenId)>;

    explicit DryPenalty(PieceLookup get_piece) : get_piece_(std::move(get_piece)) {}

    void apply(std::span<float> logits, std::span<const TokenId> context, const DryOptions& options);

private:
    int find_repeats(std::span<const TokenId> recent);

    PieceLookup get_piece_;
    std::vector<int> repeat_lengths_;        ///< [i]: the length of the suffix that also ends i positions earlier
    std::vector<int> max_lengths_;           ///< by token: the longest repeat that it followed; all -1 between calls
    std::vector<TokenId> penalized_tokens_;  ///< the tokens that followed a repeat of at least allowed_length
};

/// Throws Error if `breakers` exceeds DryOptions::max_breakers or DryOptions::max_breaker_bytes.
void check_dry_breakers(std::span<const std::string> breakers);

}  // namespace runnel
