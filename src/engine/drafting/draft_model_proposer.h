#pragma once

#include <vector>

#include "engine/drafting/draft_model_profile.h"
#include "engine/drafting/draft_model_runner.h"
#include "engine/drafting/proposer.h"

namespace runnel {

/// Decides when a draft model runs, how much context it prefills, and how long each draft is.
///
/// The draft model prefills only if drafting is expected to recover that time within the output. Otherwise it only runs
/// probes, from a budget of 1% of the target's time, plus the time saved by accepted tokens, minus drafting time.
class DraftModelProposer final : public Proposer {
public:
    DraftModelProposer(LoadedModel& model, MemoryBudget& budget, const SpeculationOptions& options,
                       DraftModelProfile profile);

    void propose(std::span<DraftProposal> proposals, const StepCosts& target_costs) override;
    void record_target_time(double seconds) override;
    void update_acceptance(const DraftProposal& proposal, std::span<const TokenId> output, bool is_last) override;
    void request_eviction() noexcept override { should_evict_ = true; }

private:
    struct State;

    struct ActiveDraft {
        DraftProposal* proposal;
        State* state;
        DraftLimits limits;   ///< min_length tokens are drafted regardless of their expected gain
        int token_count;      ///< tokens to compute in the next forward pass
        double survival = 1;  ///< the probability that all draft tokens so far are accepted
    };

    /// The state that all proposals of one step share.
    struct StepState {
        int sequence_count = 0;
        const StepCosts* target_costs = nullptr;
        int prefill_budget = 0;
        int planned_length = 1;      ///< the maximum over all sequences
        double planned_rate = 0;     ///< tokens per second, summed over all sequences
        double prefill_seconds = 0;  ///< prefill that is expected to pay off; not charged to the probe budget
        double probe_seconds = 0;
    };

    State& get_state(const SequencePlan& sequence);
    double estimate_remaining_tokens(const SequencePlan& sequence) const;
    bool should_restart(const DraftContext& context, int window_size) const;
    double estimate_prefill_seconds(const DraftContext& context, int window_size) const;
    double estimate_verify_seconds(int draft_position) const;

    void plan_draft(DraftProposal& proposal);
    int add_to_batch(DraftProposal& proposal, int window_size, DraftLimits limits);
    bool prune_batch(int drafted_count);
    void decode_one_token();

    LoadedModel& model_;
    MemoryBudget& budget_;
    bool is_fixed_;
    bool shares_kv_cache_;
    int max_window_size_;
    DraftModelRunner runner_;
    StepState step_;
    std::vector<ActiveDraft> batch_;
    std::vector<DraftModelInput> inputs_;
    bool should_evict_ = false;

    // Measured at run time:
    StepCosts decode_costs_;     ///< indexed by sequence count
    double seconds_per_token_;   ///< draft model prefill
    AcceptanceRate acceptance_;  ///< over all sequences
    double mean_output_tokens_ = 128;
    double probe_budget_seconds_ = 0;
};

}  // namespace runnel
