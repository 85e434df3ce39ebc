#pragma once

#include <list>
#include <memory>
#include <vector>

#include "base/arithmetic.h"
#include "engine/clock.h"
#include "engine/disk/disk_cache.h"
#include "engine/prefix_cache.h"
#include "engine/step.h"

namespace runnel {

struct SequenceGroup;

/// The state of one generation, from arrival to finish. Only the Scheduler modifies it.
struct Sequence {
    enum class Status { Waiting, ReadingDisk, Prefilling, Decoding, Finished };

    /// The resources of a running sequence, other than its pages.
    struct Slot {
        Buffer conv_state;
        MemoryReservation conv_state_reservation;
        DraftState draft_state;
        DiskCache::SequenceState disk_state;
        int computed_token_count = 0;   ///< less than cached_token_count while conv_state is recomputed
        int cached_token_count = 0;     ///< positions whose KV cache entries came from a cache
        int shared_prefix_length = 0;   ///< the earliest position that another sequence awaits in this step, or 0
        bool needs_checkpoint = false;  ///< a chunk must end at cached_token_count, to save conv_state there
        bool is_resumed = false;        ///< true after a requeue, when cache hits may be its own work
    };

    explicit Sequence(Generation generation);

    int size() const { return static_cast<int>(tokens.size()); }
    int count_pages() const { return ceil_div(size(), tokens_per_page); }
    int count_uncomputed_tokens() const { return size() - slot.computed_token_count; }
    /// Returns the first position whose output is still required: for scoring, or else to sample the next token.
    int get_output_start() const { return scored_range.empty() ? size() - 1 : scored_range.first; }
    /// Returns the cache keys of the positions whose KV cache entries are final.
    CacheKeys get_computed_keys() const {
        return CacheKeys(cache_keys).first(std::max(slot.computed_token_count, slot.cached_token_count));
    }
    bool needs_embeddings(size_t image_index) const {
        return !image_embeddings[image_index] && request.images[image_index].get_end() > slot.computed_token_count;
    }
    /// Returns the largest chunk that one step can compute.
    int count_schedulable_tokens() const;

    /// Records that another sequence waits for this one to reach `position`.
    void add_prefix_waiter(int position) {
        slot.shared_prefix_length =
            std::min(slot.shared_prefix_length > 0 ? slot.shared_prefix_length : INT_MAX, position);
    }
    /// Returns the number of tokens to compute before a waiting sequence can start or this one can sample.
    int count_urgent_tokens() const {
        return (slot.shared_prefix_length > slot.computed_token_count ? slot.shared_prefix_length : size()) -
               slot.computed_token_count;
    }

    /// Called only just before the sequence starts, because cache_keys is nine times as large as `tokens`.
    void build_cache_keys();
    /// Sets the status of a running sequence to Prefilling or Decoding.
    void update_status();

    bool is_finished() const { return status == Status::Finished || listener->is_cancelled(); }
    void finish(FinishReason reason, std::exception_ptr failure = nullptr) noexcept {
        status = Status::Finished;
        result = {reason, counts, std::move(failure)};
    }
    void fail(std::exception_ptr failure) noexcept { finish(FinishReason::Failed, std::move(failure)); }

    Status status = Status::Waiting;
    GenerationRequest request;  ///< `prompt` is moved to `tokens`
    std::shared_ptr<GenerationListener> listener;
    SequenceGroup* group = nullptr;  ///< valid until the sequence finishes
    std::vector<TokenId> tokens;     ///< the prompt, then the generated tokens
    std::vector<CacheKey> cache_keys;
    /// Nonzero and unique if request.cache_prompt is false. Its pages then match only itself, after a preemption.
    int64_t private_cache_id = 0;
    PrefixCache::PageTable page_table;
    Slot slot;

    std::vector<Embeddings> image_embeddings;  ///< one per image; freed once the image is computed
    int64_t last_tile_ordinal = 0;             ///< orders the sequences by their most recently encoded tile
    PositionRange scored_range;                ///< the prompt positions whose outputs are still required
    std::vector<ScoredToken> scores;           ///< of the leading prompt tokens, if request.prompt_logprobs is set
    GenerationCounts counts;
    GenerationResult result;  ///< set when the sequence finishes

    // Each of these recoveries is tried once. A successful start resets both flags.
    bool has_failed_start = false;
    bool has_released_scratch = false;

    std::optional<Clock::time_point> start_time;
    Clock::time_point prefill_end_time;
};

/// The sequences of one request, which are scheduled as one unit for fairness.
struct SequenceGroup {
    std::list<Sequence> waiting;  ///< in start order
    int running_count = 0;
    int64_t arrival_index = 0;

    // Why the first waiting sequence did not start at the last attempt:
    int required_pages = 0;               ///< this many pages were unavailable
    Sequence* prefix_producer = nullptr;  ///< this sequence is computing a shared prefix
    int shared_prefix_length = 0;         ///< the position that prefix_producer must reach
};

}  // namespace runnel
