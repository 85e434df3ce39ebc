#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "engine/drafting/proposer.h"
#include "engine/loaded_model.h"

namespace runnel {

/// Proposes draft tokens from a Proposer, a grammar's forced tokens or n-gram lookup, and uses their acceptance rates
/// to decide how many to verify. Speculation never changes the output.
class Speculator {
public:
    /// `log` is used after construction; the constructor logs to options.log.
    Speculator(LoadedModel& model, MemoryBudget& budget, const EngineOptions& options, LogSink log);

    int get_max_draft_tokens() const { return max_draft_tokens_; }

    /// Returns one proposal per decoding sequence, valid until the next call. The drafts are empty if the step has
    /// prefill tokens and the draft length is not fixed.
    std::span<const DraftProposal> propose(const StepPlan& plan);
    /// Returns true if drafts for the next step are likely to gain more than overlapping it with the latest step.
    bool expects_drafts() const { return expects_drafts_; }
    void on_forward_pass(const StepPlan& plan, const ForwardBatch& batch);
    /// Updates the step costs, and the acceptance rates if `output` belongs to the latest proposals.
    void on_step_output(const StepOutput& output, bool is_latest) noexcept;
    void request_eviction() noexcept;

private:
    void propose_ngram(const SequencePlan& sequence, int max_length, Draft& draft);
    void select_drafts(std::span<DraftProposal> proposals, double draft_seconds);
    void limit_draft_rows(std::span<DraftProposal> proposals, int prefill_tokens);
    void update_acceptance(const DraftProposal& proposal, const SequenceOutput& result);
    void check_drafter_acceptance(bool is_accepted);

    SpeculationOptions options_;
    int max_invariant_rows_;
    int max_draft_tokens_;
    LogSink log_;
    std::unique_ptr<Proposer> proposer_;  ///< may be null

    std::vector<DraftProposal> proposals_;  ///< never shrinks, so that the drafts keep their storage
    int proposal_count_ = 0;                ///< those that predict the latest step's output
    bool expects_drafts_ = false;
    std::vector<TokenId> output_tokens_;
    std::vector<Draft*> drafts_;
    DraftSelector selector_;
    StepCosts target_costs_;
    AcceptanceRate forced_token_rate_{0.8};
    std::array<AcceptanceRate, 7> ngram_rates_;

    int64_t drafted_count_ = 0;
    int64_t accepted_count_ = 0;
    bool has_warned_ = false;
};

}  // namespace runnel
