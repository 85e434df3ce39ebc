#pragma once

#include <list>

#include "engine/model_runner.h"
#include "engine/scheduler.h"

namespace runnel {

/// The continuous batching loop, which passes plans from the scheduler to the model runner and outputs back. It sizes
/// the steps from their measured time, and recovers from a failed step. Not thread-safe.
class EngineCore {
public:
    /// `disk_cache` may be null.
    EngineCore(LoadedModel& model, DiskCache* disk_cache, const EngineOptions& options, const LogSink& log);

    void add_groups(std::list<SequenceGroup> groups) noexcept { scheduler_.add_groups(std::move(groups)); }
    void cancel_all() noexcept { scheduler_.cancel_all(); }
    /// Frees up to `bytes` each of cached embeddings and of pages, and the drafter's caches if pages are insufficient.
    void evict(int64_t bytes) noexcept;
    /// Unlike evict(), may be called during a step.
    void evict_embeddings(int64_t bytes) noexcept { runner_.evict_embeddings(bytes); }

    /// Runs one step, unless cancelled sequences must be removed first. Returns the finished sequences, each with its
    /// result; the caller notifies their listeners.
    std::list<Sequence> step() noexcept;
    void release_scratch_if_idle() noexcept;

    EngineStats get_stats() const;
    int count_requests() const { return scheduler_.count_requests(); }
    /// Returns the budget of the memory that holds the KV cache.
    MemoryBudget& get_budget() const { return cache_.get_budget(); }

private:
    /// Reduced batch limits that apply for remaining_steps after a failed step.
    struct BatchBackoff {
        int max_sequences = INT_MAX;
        int max_prefill_tokens = INT_MAX;
        int remaining_steps = 0;
    };

    Scheduler::StepLimits compute_step_limits() const;
    void execute_step();
    void record_timings(const StepOutput& output);
    void recover_from_failure(bool is_out_of_memory) noexcept;
    void report_clamping();

    Backend& backend_;
    LogSink log_;
    int max_batch_tokens_;
    PagePool page_pool_;
    MemoryBudget device_budget_;
    PrefixCache cache_;
    Scheduler scheduler_;
    ModelRunner runner_;
    BatchBackoff backoff_;
    int prefill_token_count_ = 0;  ///< in the latest plan
    double seconds_per_token_ = 0;
    bool is_pool_contended_ = false;  ///< another model was waiting for the thread pool after the last step
    int64_t step_count_ = 0;
    double prompt_seconds_ = 0;
    double generation_seconds_ = 0;
    int64_t clamped_count_ = 0;
    int64_t reported_clamped_count_ = 0;
};

}  // namespace runnel
