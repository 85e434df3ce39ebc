#pragma once

// The values that pass between the Scheduler and the ModelRunner. They own no state of a sequence.

#include <memory>
#include <span>
#include <vector>

#include "engine/drafting/draft_state.h"
#include "engine/generation.h"
#include "ops/sampling/batch_sampler.h"

namespace runnel {

using Embeddings = std::shared_ptr<const OwnedRows>;  ///< in device memory, so only the engine thread may free them

/// Limits the rows of prompt logits that exist at once, each of which takes up to 0.5 MiB.
constexpr int max_logit_rows = 96;

/// One sequence's work in a step: the positions [position, position + token_count).
///
/// A position's input is its entry of `embeddings` if it belongs to an image, and otherwise its entry of `tokens`. The
/// position after `tokens` takes the result of the previous step, which is still on the device.
struct SequencePlan {
    const GenerationRequest* request = nullptr;
    std::span<const TokenId> tokens;         ///< the prompt and all tokens generated so far
    std::span<const Embeddings> embeddings;  ///< one per request->images
    int position = 0;
    int token_count = 0;
    int cached_token_count = 0;  ///< positions below this are already in the KV cache

    PositionRange scored_range;  ///< the positions whose logits or scores are requested
    bool samples_token = false;  ///< from the last position
    int generated_count = 0;
    int remaining_count = 0;   ///< tokens that the sequence may still generate
    int max_draft_tokens = 0;  ///< allocated positions after the last one

    // Storage that the scheduler allocates and only the model runner writes:
    std::byte* const* page_table = nullptr;
    float* conv_state = nullptr;
    DraftState* draft_state = nullptr;

    bool has_device_input() const { return position == std::ssize(tokens); }
};

/// Requests the embeddings of request->images[image_index].
struct EncoderRequest {
    const GenerationRequest* request = nullptr;
    size_t image_index = 0;
};

/// The views in a plan are valid until the scheduler's next update.
struct StepPlan {
    std::vector<SequencePlan> sequences;  ///< decoding sequences first
    int decode_count = 0;
    int prefill_token_count = 0;
    std::vector<EncoderRequest> encoder_requests;  ///< highest priority first

    std::span<const SequencePlan> get_decodes() const { return std::span(sequences).first(decode_count); }
};

struct SequenceOutput {
    SampledTokens sampled;   ///< every token but the last is an accepted draft token; also holds any other failure
    bool ends_turn = false;  ///< the last token is an end token
    int draft_count = 0;     ///< verified draft tokens
    // For scored_range, one of:
    std::vector<ScoredToken> scores;  ///< of the token after each position
    std::vector<float> logits;        ///< one row per position

    /// Clears the output but keeps the storage of sampled.tokens, so that a decode step allocates nothing.
    void reset(int new_draft_count) {
        sampled.tokens.clear();
        *this = {.sampled = {std::move(sampled.tokens)}, .draft_count = new_draft_count};
    }
};

/// Empty if the encoder needs more steps.
struct EncoderResult {
    Embeddings embeddings;
    std::exception_ptr failure;
};

struct StepOutput {
    std::vector<SequenceOutput> sequences;       ///< parallel to StepPlan::sequences
    std::vector<EncoderResult> encoder_results;  ///< parallel to StepPlan::encoder_requests
    int decode_row_count = 0;                    ///< including draft tokens
    int prefill_token_count = 0;
    double encoder_seconds = 0;
    double draft_seconds = 0;
    double forward_seconds = 0;  ///< through the logits; on an asynchronous backend, through sampling
    double sampling_seconds = 0;
};

}  // namespace runnel
