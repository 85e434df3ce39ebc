#pragma once

#include <span>
#include <vector>

#include "engine/drafting/draft_context.h"
#include "engine/drafting/draft_planner.h"
#include "engine/loaded_model.h"
#include "ops/sampling/batch_sampler.h"

namespace runnel {

struct DraftModelInput {
    DraftContext* context = nullptr;
    const GenerationRequest* request = nullptr;  ///< has no constraint, which could not roll back a rejected token
    Draft* draft = nullptr;
    int token_count = 0;  ///< tokens to compute; a draft token is sampled only if none remains uncomputed
};

/// Runs the draft model to propose one token per sequence. Sampling uses the request's options and the same random
/// number as the target at that position, so similar distributions give the same token at any temperature.
class DraftModelRunner {
public:
    /// Tokens with a probability below `min_probability` are not proposed.
    DraftModelRunner(LoadedModel& model, float min_probability, double prior_acceptance);

    /// Appends each proposed token to its context and draft, with its confidence bucket. Throws Error on NaN logits.
    void propose(std::span<const DraftModelInput> inputs);

private:
    void append_draft_token(const DraftModelInput& input, TokenId token, std::span<const float> logits);

    DraftModel& model_;
    BatchSampler sampler_;  ///< on the host, because confidences need the logits
    float min_probability_;
    ConfidenceBuckets greedy_buckets_;
    ConfidenceBuckets random_buckets_;
    ForwardBatch batch_;
    std::vector<const DraftModelInput*> sampled_inputs_;
    std::vector<SamplingChain> chains_;   ///< parallel to sampled_inputs_
    std::vector<SampledTokens> results_;  ///< parallel to sampled_inputs_
    std::vector<TokenLogprob> top_logits_;
};

}  // namespace runnel
