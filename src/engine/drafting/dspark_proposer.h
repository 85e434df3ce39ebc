#pragma once

#include <vector>

#include "engine/drafting/proposer.h"
#include "engine/loaded_model.h"

namespace runnel {

/// Proposes a block of tokens in one forward pass of a DSpark drafter. The drafter reads the target's auxiliary hidden
/// states and stores its KV cache in the target's pages.
class DsparkProposer final : public Proposer {
public:
    DsparkProposer(LoadedModel& model, const SpeculationOptions& options);

    void propose(std::span<DraftProposal> proposals, const StepCosts& target_costs) override;
    void on_forward_pass(const StepPlan& plan, const ForwardBatch& batch) override;
    void update_acceptance(const DraftProposal& proposal, std::span<const TokenId> output, bool is_last) override;

private:
    DraftPlan plan_draft(std::span<const DraftProposal> proposals, const StepCosts& target_costs);
    void flush_hidden_states(const SequencePlan& sequence);

    Memory& memory_;
    const Decoder& target_;
    Drafter& drafter_;
    SpeculationOptions options_;
    std::vector<DraftRequest> requests_;
    std::vector<Draft*> drafts_;  ///< parallel to requests_

    StepCosts costs_;
    ConfidenceBuckets confidence_buckets_;
    AcceptanceRate acceptance_{0.7};

    // While drafting gives no speedup, the drafter is paused and probed with exponential backoff.
    bool is_paused_ = false;
    int probe_interval_ = 1;
    int steps_until_probe_ = 0;
};

}  // namespace runnel
