#pragma once

#include <array>
#include <span>
#include <vector>

#include "ops/sampling/candidates.h"
#include "ops/sampling/penalties.h"
#include "ops/sampling/sampling_request.h"

namespace runnel {

/// A range of samplers that needs no allocation.
struct SamplerChain {
    std::array<SamplerKind, static_cast<size_t>(SamplerKind::Temperature) + 1> kinds{};
    size_t count = 0;

    const SamplerKind* begin() const { return kinds.data(); }
    const SamplerKind* end() const { return kinds.data() + count; }
};

/// Returns the samplers of options.order that can change the token at `position`, on which only XTC depends. A
/// temperature of 0 or less ends the chain, and selects the top token.
SamplerChain build_sampler_chain(const SamplingOptions& options, size_t position);

/// Samples tokens. The result depends only on the arguments, so sampling is batch-invariant. Not thread-safe.
class Sampler {
public:
    /// Suppresses `unused_tokens`, and `end_tokens` under ignore_eos, unless a constraint allows no other token.
    Sampler(std::vector<TokenId> unused_tokens, std::vector<TokenId> end_tokens, DryPenalty::PieceLookup get_piece)
        : unused_tokens_(std::move(unused_tokens)),
          end_tokens_(std::move(end_tokens)),
          dry_penalty_(std::move(get_piece)) {}

    /// Modifies `logits`. Does not advance the request's constraint.
    GeneratedToken sample_token(std::span<float> logits, const SamplingRequest& request);

    /// Returns the token that sample_token returns if request.constraint rejects its first token. Takes the same
    /// arguments: `logits` are the model's, and are modified.
    TokenId resample_constrained(std::span<float> logits, const SamplingRequest& request);

private:
    void apply_penalty(SamplerKind kind, std::span<float> logits, std::span<const TokenId> context,
                       const SamplingOptions& options);
    SamplerChain preprocess_logits(std::span<float> logits, const SamplingRequest& request);
    void apply_sampler(SamplerKind kind, std::span<const TokenId> context, const SamplingOptions& options);
    TokenId run_chain(const SamplerChain& chain, std::span<const float> logits, const SamplingRequest& request,
                      int attempt);
    TokenId run_masked_chain(const SamplerChain& chain, std::span<float> logits, const SamplingRequest& request);

    std::vector<TokenId> unused_tokens_;
    std::vector<TokenId> end_tokens_;
    RepeatPenalty repeat_penalty_;
    DryPenalty dry_penalty_;
    TokenArray<float> raw_logits_;
    Candidates candidates_;
};

}  // namespace runnel
