#pragma once

#include <atomic>
#include <exception>
#include <format>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/error.h"
#include "base/token.h"
#include "image/image.h"
#include "ops/sampling/sampling_request.h"

namespace runnel {

class ContextExceeded : public Error {
public:
    ContextExceeded(int prompt_length, int max_length)
        : Error(std::format("the request ({} tokens) exceeds the available context size ({} tokens)", prompt_length,
                            max_length)),
          prompt_tokens(prompt_length),
          context_length(max_length) {}

    int prompt_tokens;
    int context_length;
};

class QueueFull : public Error {
public:
    explicit QueueFull(int max_size)
        : Error(std::format("the queue is full (limit: {} waiting requests); try again shortly", max_size)) {}
};

/// Prompt positions [position, get_end()) use the tile's embeddings instead of token embeddings.
struct MultimodalInput {
    int position = 0;
    std::shared_ptr<const ImageTile> tile;

    int get_end() const { return position + tile->token_count; }
};

/// The positions [first, end).
struct PositionRange {
    int first = 0;
    int end = 0;

    bool empty() const { return first >= end; }
};

struct GenerationRequest {
    std::vector<TokenId> prompt;
    std::vector<MultimodalInput> images;  ///< sorted by position
    SamplingOptions sampling;
    std::optional<int> max_tokens;    ///< empty: until the context is full; 0 only fills the cache
    bool ignore_eos = false;          ///< end-of-turn tokens are never sampled
    bool cache_prompt = true;         ///< if false, the request neither reads nor fills any cache
    Sha256 cache_scope{};             ///< requests share cache entries only if their scopes are equal
    std::optional<int> top_logprobs;  ///< if set, tokens carry their log-probability and this many alternatives
    std::unique_ptr<TokenConstraint> constraint;
    std::optional<int> prompt_logprobs;  ///< if set, the prompt is scored, with this many alternatives per token
    PositionRange logits_range;          ///< prompt positions whose logits are delivered; ignored with prompt_logprobs
    std::vector<float> adapter_scales = {};  ///< one per adapter; empty selects the defaults

    SamplingRequest to_sampling_request(std::span<const TokenId> context) const {
        return {&sampling, context, ignore_eos, top_logprobs, constraint.get()};
    }
};

struct GenerationCounts {
    int prompt_tokens = 0;
    int cached_tokens = 0;  ///< prompt tokens that were not computed for this request
    int generated_tokens = 0;
    int decode_tokens = 0;  ///< the tokens generated during generation_ms; the first token comes from prefill
    int drafted_tokens = 0;
    int accepted_tokens = 0;
    double prompt_ms = 0;
    double generation_ms = 0;
};

enum class FinishReason {
    EndOfTurn,    ///< the model generated an end token, which was delivered as the last token
    Stopped,      ///< on_token returned false
    Length,       ///< max_tokens was reached
    ContextFull,  ///< the context length, or the entire memory budget, was exhausted
    Cancelled,
    Failed,
};

struct GenerationResult {
    FinishReason reason = FinishReason::Failed;
    GenerationCounts counts;
    std::exception_ptr failure;  ///< set if `reason` is Failed
};

/// Receives the output of one generation. Callbacks run on the engine thread, so blocking stalls every request.
class GenerationListener {
public:
    virtual ~GenerationListener() = default;

    /// Called once per position of logits_range, in order, before any token. An exception fails only this generation.
    virtual void on_logits(int /*position*/, std::span<const float> /*logits*/) {}
    /// Called once if prompt_logprobs is set, with every prompt token, before any generated token.
    virtual void on_scores(std::span<const ScoredToken> /*scores*/) {}

    /// Returns false to make `token` the last token. An exception fails only this generation.
    virtual bool on_token(const GeneratedToken& token, const GenerationCounts& counts) = 0;

    /// Called exactly once, after all other callbacks.
    virtual void on_finish(const GenerationResult& result) noexcept = 0;

    /// Returns the budget bytes that the request holds outside the engine, which its KV cache pages can never use.
    virtual int64_t get_reserved_bytes() const { return 0; }

    /// Finishes the generation as Cancelled within one step. Thread-safe. Cancel all generations of a request together:
    /// the scheduler checks only the first waiting one.
    void cancel() { is_cancelled_ = true; }
    bool is_cancelled() const { return is_cancelled_; }

private:
    std::atomic<bool> is_cancelled_ = false;
};

struct Generation {
    GenerationRequest request;
    std::shared_ptr<GenerationListener> listener;
};

struct TokenizedText {
    std::vector<TokenId> tokens;
    int padding_token_count = 0;  ///< trailing tokens that yield embeddings but are masked in attention
};

/// Receives one vector if the model pools, otherwise one per token, concatenated. They are unnormalized and writable.
using EmbeddingVisitor = std::function<void(size_t text_index, std::span<float> embeddings)>;

}  // namespace runnel
