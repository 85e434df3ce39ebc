#pragma once

#include <span>
#include <vector>

#include "base/memory_budget.h"
#include "engine/generation.h"
#include "engine/loaded_model.h"

namespace runnel {

/// The draft model's KV cache and convolution state for a window of one sequence's tokens and its draft tokens.
class DraftContext {
public:
    DraftContext(const DraftModel& model, Memory& memory, MemoryBudget& budget)
        : model_(model), memory_(memory), budget_(budget) {}

    /// Rolls back the draft tokens that differ from `tokens`, then appends the rest. `tokens` extends the last call's.
    void sync_tokens(std::span<const TokenId> tokens);
    /// Appends a draft token. A token outside the draft model's vocabulary is replaced by token 0.
    void append_token(TokenId token);

    /// Discards the cache and shrinks the window to `max_size` tokens: the first few, which are attention sinks, and
    /// the latest. Image positions are omitted. Call only right after sync_tokens.
    void reset_window(int max_size, std::span<const MultimodalInput> images);
    void release_cache() noexcept;

    /// Allocates the cache for the window plus `draft_length` tokens. Returns false if the budget is too low.
    bool reserve_cache(int draft_length);
    /// Replaces reset_window and reserve_cache for a model with the target's cache layout: all tokens but the last
    /// count as computed, in the target's `pages` and `conv_state`. The draft model writes only to copies.
    bool share_target_cache(std::byte* const* pages, const float* conv_state);
    /// Adds the next `token_count` uncomputed tokens to `batch` and marks them computed. Only the window's last token
    /// has an output.
    void add_slice(int token_count, ForwardBatch& batch);

    /// Returns all of the sequence's tokens followed by the draft tokens, for sampling.
    std::span<const TokenId> get_tokens() const { return tokens_; }
    int get_window_size() const { return static_cast<int>(window_.size()); }
    int count_uncomputed_tokens() const { return get_window_size() - computed_count_; }
    bool has_computed_tokens() const { return computed_count_ > 0; }

private:
    struct ReservedBuffer {
        MemoryReservation reservation;
        Buffer buffer;
    };

    ReservedBuffer allocate_buffer(int64_t bytes);
    bool allocate_pages(int page_count);

    const DraftModel& model_;
    Memory& memory_;
    MemoryBudget& budget_;
    std::vector<TokenId> tokens_;
    size_t synced_count_ = 0;      ///< the number of tokens before the draft tokens
    std::vector<TokenId> window_;  ///< indexed by draft model position; ends with the same tokens as tokens_
    int computed_count_ = 0;
    ReservedBuffer conv_state_;
    std::vector<ReservedBuffer> pages_;
    std::vector<std::byte*> page_table_;
};

}  // namespace runnel
