#pragma once

#include "engine/loaded_model.h"
#include "engine/step.h"

namespace runnel {

/// Turns the last layer's rows of one step into one kind of output.
class OutputHead {
public:
    virtual ~OutputHead() = default;

    /// `states` has output_count rows for each slice of `batch`, on the device. Skips sequences that need another head.
    virtual void submit(const StepPlan& plan, const ForwardBatch& batch, Rows states, StepOutput& output) = 0;
    /// Waits for the device and completes the `output` of the last submit().
    virtual void collect() {}
};

/// Computes the logits or scores of prompt positions, and waits for them. An error fails only that sequence.
class ScoreHead final : public OutputHead {
public:
    explicit ScoreHead(LoadedModel& model) : model_(model) {}

    void submit(const StepPlan& plan, const ForwardBatch& batch, Rows states, StepOutput& output) override;

private:
    void score_rows(const SequencePlan& sequence, Rows states, SequenceOutput& output);

    LoadedModel& model_;
};

/// Samples text tokens and verifies draft tokens. Overwrites `states`, so it must be the last head.
class TextHead final : public OutputHead {
public:
    TextHead(LoadedModel& model, BatchSampler& sampler) : model_(model), sampler_(sampler) {}

    void submit(const StepPlan& plan, const ForwardBatch& batch, Rows states, StepOutput& output) override;
    void collect() override;

private:
    LoadedModel& model_;
    BatchSampler& sampler_;
    // One entry per sampled sequence:
    std::vector<SequenceOutput*> outputs_;
    std::vector<SequenceSlice> slices_;
    std::vector<SamplingChain> chains_;
    std::vector<SampledTokens> results_;
};

}  // namespace runnel
