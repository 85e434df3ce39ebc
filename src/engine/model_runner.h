#pragma once

#include <array>
#include <memory>

#include "engine/drafting/speculator.h"
#include "engine/image_encoder.h"
#include "engine/output_head.h"

namespace runnel {

/// Executes a StepPlan: encodes images, proposes draft tokens, runs the decoder and applies the output heads.
class ModelRunner {
public:
    /// `budget` covers the backend's memory. `log` is used after construction; the constructor logs to options.log.
    ModelRunner(LoadedModel& model, MemoryBudget& budget, const EngineOptions& options, LogSink log);

    /// Starts a step. An asynchronous backend does not wait for it. At most two steps may be in flight.
    void submit(const StepPlan& plan);
    /// Returns true if the next step may be submitted before the latest one is collected.
    bool can_overlap() const { return can_overlap_; }
    /// Waits for the oldest step in flight. The result is valid until the next submit().
    StepOutput& collect();
    /// Forgets the steps in flight, after an exception.
    void abort_steps() noexcept;

    int get_max_draft_tokens() const { return speculator_.get_max_draft_tokens(); }
    int64_t get_encoded_tile_count() const { return image_encoder_.get_encoded_tile_count(); }
    void evict_embeddings(int64_t bytes) noexcept { image_encoder_.evict(bytes); }
    /// Asks the drafter to free its caches.
    void request_eviction() noexcept { speculator_.request_eviction(); }

private:
    struct Step {
        std::vector<std::unique_ptr<OutputHead>> heads;
        StepOutput output;
        Clock::time_point start_time;
    };

    void add_slice(const SequencePlan& sequence, std::span<const TokenId> draft_tokens);

    LoadedModel& model_;
    std::unique_ptr<BatchSampler> sampler_;
    Speculator speculator_;
    ImageEncoder image_encoder_;
    ForwardBatch batch_;
    std::array<Step, 2> steps_;  ///< used alternately
    int64_t submitted_count_ = 0;
    int64_t collected_count_ = 0;
    bool can_overlap_ = false;
    Clock::time_point last_collect_time_;
};

}  // namespace runnel
