#pragma once

#include <climits>
#include <list>
#include <vector>

#include "engine/engine_stats.h"
#include "engine/sequence.h"
#include "models/conv_layout.h"

namespace runnel {

/// Selects the sequences that run, allocates their KV cache pages, and applies the results. Never calls a model.
///
/// Scheduling is fair per request. A free slot goes to the request with the fewest running sequences, then to the
/// oldest; a request that cannot start blocks no other. A request with no running sequence may preempt younger requests
/// for pages, and any request's second and later sequences for pages and slots, if that lets it start. The oldest
/// request therefore always finishes.
class Scheduler {
public:
    struct Limits {
        int max_sequences;
        int context_length;  ///< of one sequence, and of the KV cache that all running sequences share
        /// How long a request waits for memory while no sequence is running that could release any.
        Clock::duration memory_wait_timeout = std::chrono::seconds(30);
    };

    struct StepLimits {
        int max_prefill_tokens;
        int max_prefill_tokens_while_decoding = max_prefill_tokens;
        int max_draft_tokens = 0;  ///< per sequence
        int max_sequences = INT_MAX;
    };

    /// `disk_cache` may be null. With one, a started sequence holds its slot but is not computed until its reads end.
    Scheduler(PrefixCache& cache, DiskCache* disk_cache, ConvLayout conv_layout, Limits limits);

    void add_groups(std::list<SequenceGroup> groups) noexcept;

    /// Returns the plan of the next step, or null if there is no work. While a step is in flight, only the next decode
    /// step of the same sequences can be scheduled, and null means that update() must come first.
    const StepPlan* schedule(const StepLimits& limits);
    /// Applies the output of the oldest step in flight, calls the listeners and checks the stop conditions.
    void update(StepOutput& output);
    int count_steps_in_flight() const { return in_flight_count_; }

    /// Removes and returns the finished and cancelled sequences that no step in flight uses. Their pages stay cached.
    std::list<Sequence> take_finished() noexcept;
    /// Requeues the running sequences and forgets the steps in flight. If `failure` is set, fails the sequences too.
    void abort_steps(const std::exception_ptr& failure = nullptr) noexcept;
    void cancel_all() noexcept;

    int count_requests() const { return static_cast<int>(groups_.size()); }
    int count_running() const { return static_cast<int>(running_.size()); }
    /// Returns the counts of sequences, tokens and pages.
    EngineStats get_stats() const;

private:
    using SequenceIterator = std::list<Sequence>::iterator;

    // scheduler.cpp: planning and applying steps.
    bool schedule_overlapping_step();
    void schedule_encoder(int lookahead_tokens);
    void schedule_prefill(int token_budget);
    void add_to_plan(Sequence& sequence, int token_count, int max_draft_tokens = 0);
    int count_remaining_tokens(const Sequence& sequence) const;
    void apply_prefill(Sequence& sequence, const SequencePlan& plan, SequenceOutput& output);
    void apply_tokens(Sequence& sequence, const SequenceOutput& output);
    void cache_computed_tokens(Sequence& sequence);

    // scheduler_admission.cpp: starting, preempting and removing sequences.
    int count_reserved_pages(const Sequence& sequence) const;
    int64_t compute_required_bytes(const Sequence& sequence, int page_count, int conv_state_count) const;
    bool can_allocate(const Sequence& sequence, int page_count, int conv_state_count = 0);
    bool try_allocate_positions(Sequence& sequence, int position_count);
    bool can_start_by_preempting(const SequenceGroup& group);
    SequenceIterator select_preemption_victim();
    void admit_waiting(int max_running);
    bool try_start_sequence(SequenceGroup& group, int max_running);
    bool wait_for_prefix_producer(SequenceGroup& group, int cached_length);
    void handle_allocation_failure(Sequence& sequence, bool has_timed_out);
    void start_sequence(Sequence& sequence, const PrefixCache::Match& match);
    void restore_from_disk();
    void save_checkpoint(Sequence& sequence);
    void cache_sequence(Sequence& sequence) noexcept;
    void requeue_sequence(SequenceIterator it) noexcept;
    void preempt_sequence(SequenceIterator it) noexcept;

    PrefixCache& cache_;
    DiskCache* disk_cache_;
    ConvLayout conv_layout_;
    Limits limits_;
    int pool_pages_;
    /// Pages beyond pool_pages_ for sequences of at most this many pages, so that long sequences cannot starve them.
    int reserved_page_count_;
    std::list<SequenceGroup> groups_;  ///< oldest first
    std::list<Sequence> running_;      ///< sorted by arrival_index, then by start order
    bool has_arrivals_ = false;        ///< since the last admission
    int64_t next_arrival_index_ = 0;
    int64_t last_private_cache_id_ = 0;
    int64_t last_tile_ordinal_ = 0;
    Clock::time_point last_busy_time_;  ///< when a sequence last ran or the queue was last empty
    EngineStats totals_;

    StepPlan plan_;                    ///< of the latest step
    std::vector<Sequence*> batch_;     ///< parallel to plan_.sequences
    std::vector<Sequence*> encoding_;  ///< parallel to plan_.encoder_requests
    int in_flight_count_ = 0;
};

}  // namespace runnel
