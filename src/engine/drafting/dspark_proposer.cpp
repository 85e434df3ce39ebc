#include "engine/drafting/dspark_proposer.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/clock.h"

namespace runnel {
namespace {

/// The target's auxiliary hidden states from first_position on, not yet passed to the drafter.
struct PendingHiddenStates : ProposerState {
    Buffer rows;  ///< device memory for one page of positions
    int row_count = 0;
    int first_position = 0;
};

PendingHiddenStates& get_pending_states(const SequencePlan& sequence) {
    if (!sequence.draft_state->proposer_state)
        sequence.draft_state->proposer_state = std::make_unique<PendingHiddenStates>();
    return static_cast<PendingHiddenStates&>(*sequence.draft_state->proposer_state);
}

}  // namespace

DsparkProposer::DsparkProposer(LoadedModel& model, const SpeculationOptions& options)
    : memory_(model.backend->get_memory()), target_(model.decoder), drafter_(*model.drafter), options_(options) {
    for (size_t i = 0; i < confidence_buckets_.size(); ++i)
        confidence_buckets_[i] = AcceptanceRate((i + 0.5) / confidence_buckets_.size());
}

/// Returns an infinite throughput to force the drafter to run, since no lookup draft can beat that.
DraftPlan DsparkProposer::plan_draft(std::span<const DraftProposal> proposals, const StepCosts& target_costs) {
    constexpr int max_probe_interval = 64;
    constexpr double forced_throughput = std::numeric_limits<double>::infinity();
    const DraftLimits limits = std::ranges::max_element(proposals, {}, [](const DraftProposal& proposal) {
                                   return proposal.limits.max_length;
                               })->limits;
    if (options_.is_fixed || limits.max_length == 0) return {limits.max_length, forced_throughput};
    const int sequence_count = static_cast<int>(proposals.size());
    const auto draft_seconds = [&](int length) {
        return costs_.empty() ? 0 : costs_.estimate_seconds(sequence_count * length);
    };
    const DraftPlan best = plan_drafts(sequence_count, limits, acceptance_.get_value(), target_costs, draft_seconds);
    is_paused_ = best.length == 0;
    if (!is_paused_ || --steps_until_probe_ > 0) return best;
    probe_interval_ = std::min(2 * probe_interval_, max_probe_interval);
    steps_until_probe_ = probe_interval_;
    return {1, forced_throughput};
}

void DsparkProposer::propose(std::span<DraftProposal> proposals, const StepCosts& target_costs) {
    const auto [length, throughput] = plan_draft(proposals, target_costs);
    if (length == 0) return;
    const auto start = Clock::now();
    const int sequence_count = static_cast<int>(proposals.size());
    requests_.clear();
    drafts_.clear();
    for (DraftProposal& proposal : proposals) {
        if (proposal.lookup_draft.estimate_throughput(sequence_count, target_costs) >= throughput) continue;
        const SequencePlan& sequence = *proposal.sequence;
        const int slot_count = std::min(length, proposal.limits.max_length);
        if (slot_count == 0) continue;
        flush_hidden_states(sequence);
        drafter_.add_head_tokens(sequence.tokens.last(1));
        requests_.push_back({sequence.tokens.back(), sequence.position, slot_count, sequence.page_table});
        drafts_.push_back(&proposal.model_draft);
    }
    if (requests_.empty()) return;
    std::span<const DraftToken> tokens = drafter_.propose(requests_);
    for (size_t i = 0; i < requests_.size(); tokens = tokens.subspan(requests_[i++].draft_count)) {
        for (const auto [token, confidence] : tokens.first(requests_[i].draft_count)) {
            if (!(confidence >= options_.min_confidence)) break;
            drafts_[i]->append_token(token, select_bucket(confidence_buckets_, confidence));
        }
    }
    costs_.record(static_cast<int>(requests_.size()) * length, get_elapsed_seconds(start));
}

/// While the drafter is paused, buffers single rows until their page is full, because each injection reads the
/// drafter's projection weights.
void DsparkProposer::on_forward_pass(const StepPlan& plan, const ForwardBatch& batch) {
    const ConstRows states = target_.get_aux_hidden_states();
    if (!is_paused_ || states.row_count != plan.decode_count) {
        for (const SequencePlan& sequence : plan.sequences) {
            // Draft acceptance would otherwise reveal which rare tokens another cache scope has used.
            if (sequence.request->cache_scope != Sha256{}) drafter_.use_full_head();
            if (sequence.position <= sequence.cached_token_count) drafter_.add_head_tokens(sequence.tokens);
            flush_hidden_states(sequence);
        }
        drafter_.store_context(states, batch.slices);
        return;
    }
    for (int i = 0; i < states.row_count; ++i) {
        const SequencePlan& sequence = plan.sequences[i];
        PendingHiddenStates& pending = get_pending_states(sequence);
        const size_t row_bytes = states[i].size_bytes();
        if (pending.rows.size() == 0) pending.rows = Buffer(memory_, tokens_per_page * row_bytes);
        if (pending.row_count == 0) pending.first_position = sequence.position;
        memory_.copy(pending.rows.data() + pending.row_count++ * row_bytes, states[i].data(), row_bytes);
        if ((sequence.position + 1) % tokens_per_page == 0) flush_hidden_states(sequence);
    }
}

void DsparkProposer::flush_hidden_states(const SequencePlan& sequence) {
    PendingHiddenStates& pending = get_pending_states(sequence);
    if (pending.row_count == 0) return;
    const int row_count = std::exchange(pending.row_count, 0);
    const SequenceSlice slice{
        .row_count = row_count, .position = pending.first_position, .page_table = sequence.page_table};
    drafter_.store_context({pending.rows.data<float>(), row_count, drafter_.get_aux_hidden_size()}, {&slice, 1});
}

void DsparkProposer::update_acceptance(const DraftProposal& proposal, std::span<const TokenId> output, bool is_last) {
    drafter_.add_head_tokens(output);
    proposal.model_draft.compare_with_output(output, [this](size_t /*index*/, bool is_accepted) {
        acceptance_.record(is_accepted);
        if (is_accepted && acceptance_.get_value() < 0.5) probe_interval_ = steps_until_probe_ = 1;
    });
    if (is_last) flush_hidden_states(*proposal.sequence);
}

}  // namespace runnel
