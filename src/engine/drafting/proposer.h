#pragma once

#include <span>

#include "engine/drafting/draft_planner.h"
#include "engine/step.h"
#include "models/decoder.h"

namespace runnel {

/// The candidate drafts of one decoding sequence in one step.
struct DraftProposal {
    const SequencePlan* sequence = nullptr;
    DraftLimits limits;
    Draft lookup_draft;  ///< from n-gram lookup or the grammar; needs no forward pass
    Draft model_draft;   ///< from the Proposer
    bool uses_model_draft = false;

    auto& get_draft(this auto& self) { return self.uses_model_draft ? self.model_draft : self.lookup_draft; }
    std::span<const TokenId> get_tokens_to_verify() const {
        return std::span(get_draft().tokens).first(get_draft().verify_count);
    }
};

/// A source of draft tokens, DSpark or a draft model, that decides for itself when drafting gives a speedup.
class Proposer {
public:
    virtual ~Proposer() = default;

    /// Fills model_draft in each proposal where it is expected to beat lookup_draft.
    virtual void propose(std::span<DraftProposal> proposals, const StepCosts& target_costs) = 0;
    /// Called right after the target's forward pass of `batch` is submitted.
    virtual void on_forward_pass(const StepPlan& /*plan*/, const ForwardBatch& /*batch*/) {}
    virtual void record_target_time(double /*seconds*/) {}
    /// Called for every proposal with its sampled tokens. `is_last` means that they end the turn or reach its limit.
    virtual void update_acceptance(const DraftProposal& proposal, std::span<const TokenId> output, bool is_last) = 0;
    /// Asks the proposer to free its caches because memory is low.
    virtual void request_eviction() noexcept {}
};

}  // namespace runnel
