#include "engine/drafting/draft_model_proposer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "engine/clock.h"

namespace runnel {
namespace {

constexpr double probe_time_fraction = 0.01;  // of the target's forward pass time
constexpr int probe_draft_tokens = 8;         // the budget must cover this many before a probe may prefill
constexpr int max_budgeted_probes = 4;        // caps the probe budget

constexpr int min_window_size = 48;
constexpr double prefill_gain_fraction = 1.0 / 3;  // of the expected gain, spent on a larger window
constexpr int steady_state_tokens = 2;   // uncomputed between consecutive steps: last draft token, target token
constexpr int max_prefill_tokens = 256;  // per step, so that no stream stalls

constexpr double profile_weight = 16;      // weight of the startup profile as a prior, in draft tokens
constexpr double global_rate_weight = 10;  // weight of the global acceptance rate as a sequence's prior

}  // namespace

struct DraftModelProposer::State : ProposerState {
    State(DraftModelProposer& proposer, const GenerationRequest& original)
        : context(*proposer.model_.draft_model, proposer.model_.backend->get_memory(), proposer.budget_),
          request{.sampling = original.sampling, .ignore_eos = original.ignore_eos},
          acceptance(proposer.acceptance_.get_value(), global_rate_weight) {
        const int vocab_size = proposer.model_.draft_model->vocab_size;
        std::erase_if(request.sampling.logit_bias, [&](const auto& bias) { return bias.first >= vocab_size; });
    }

    DraftContext context;
    GenerationRequest request;
    AcceptanceRate acceptance;
};

DraftModelProposer::DraftModelProposer(LoadedModel& model, MemoryBudget& budget, const SpeculationOptions& options,
                                       DraftModelProfile profile)
    : model_(model),
      budget_(budget),
      is_fixed_(options.is_fixed),
      shares_kv_cache_(profile.shares_kv_cache),
      max_window_size_(std::max(model.draft_model->max_context_length / 2, 1)),
      runner_(model, options.min_confidence, profile.top1_agreement),
      decode_costs_(std::move(profile.decode_costs)),
      seconds_per_token_(profile.seconds_per_token),
      acceptance_(profile.top1_agreement, profile_weight) {}

DraftModelProposer::State& DraftModelProposer::get_state(const SequencePlan& sequence) {
    if (!sequence.draft_state->proposer_state)
        sequence.draft_state->proposer_state = std::make_unique<State>(*this, *sequence.request);
    return static_cast<State&>(*sequence.draft_state->proposer_state);
}

/// Assumes the mean output length, or that the output is half complete if that predicts more tokens.
double DraftModelProposer::estimate_remaining_tokens(const SequencePlan& sequence) const {
    const double remaining = sequence.remaining_count;
    const double generated = sequence.generated_count;
    if (sequence.request->ignore_eos) return remaining;
    return std::min(remaining, std::max(mean_output_tokens_ - generated, generated));
}

/// Returns true if prefilling a new window of `window_size` tokens is better than extending the computed context.
bool DraftModelProposer::should_restart(const DraftContext& context, int window_size) const {
    return !context.has_computed_tokens() || context.count_uncomputed_tokens() > 2 * window_size ||
           context.get_window_size() >= model_.draft_model->max_context_length;
}

/// Returns the time to compute `context`, excluding the steady_state_tokens that every step computes.
double DraftModelProposer::estimate_prefill_seconds(const DraftContext& context, int window_size) const {
    if (shares_kv_cache_) return 0;
    const int total_tokens = static_cast<int>(context.get_tokens().size());
    const int token_count =
        should_restart(context, window_size) ? std::min(window_size, total_tokens) : context.count_uncomputed_tokens();
    return std::max(token_count - steady_state_tokens, 0) * seconds_per_token_;
}

void DraftModelProposer::propose(std::span<DraftProposal> proposals, const StepCosts& target_costs) {
    const auto start = Clock::now();
    const int sequence_count = static_cast<int>(proposals.size());
    const auto release_all = [&] {
        for (DraftProposal& proposal : proposals) get_state(*proposal.sequence).context.release_cache();
    };
    step_ = {.sequence_count = sequence_count, .target_costs = &target_costs, .prefill_budget = max_prefill_tokens};
    if (std::exchange(should_evict_, false)) return release_all();
    try {
        batch_.clear();
        for (DraftProposal& proposal : proposals) plan_draft(proposal);
        for (int drafted_count = 0; prune_batch(drafted_count); ++drafted_count) decode_one_token();
    } catch (const std::exception&) {  // the target can continue if the draft model runs out of memory or yields NaN
        release_all();
        acceptance_ = AcceptanceRate(0, profile_weight);
        for (DraftProposal& proposal : proposals) get_state(*proposal.sequence).acceptance = acceptance_;
    }
    probe_budget_seconds_ -= std::max(get_elapsed_seconds(start) - step_.prefill_seconds, 0.0);
}

void DraftModelProposer::plan_draft(DraftProposal& proposal) {
    State& state = get_state(*proposal.sequence);
    state.context.sync_tokens(proposal.sequence->tokens);
    if (is_fixed_) {
        add_to_batch(proposal, max_window_size_, {proposal.limits.max_length, proposal.limits.max_length});
        return;
    }
    const int sequence_count = step_.sequence_count;
    const double decode_seconds = decode_costs_.estimate_seconds(sequence_count);
    const DraftPlan plan = plan_drafts(sequence_count, proposal.limits, state.acceptance.get_value(),
                                       *step_.target_costs, [=](int length) { return length * decode_seconds; });
    const double lookup_rate = proposal.lookup_draft.estimate_throughput(sequence_count, *step_.target_costs);
    step_.planned_rate += std::max(plan.throughput, lookup_rate);
    if (plan.length > 0 && lookup_rate >= plan.throughput) return;

    const int min_window = std::min(min_window_size, max_window_size_);
    const double gain_per_token = step_.target_costs->estimate_seconds(sequence_count) - 1 / plan.throughput;
    const double gain_seconds = estimate_remaining_tokens(*proposal.sequence) * gain_per_token / sequence_count;
    const auto window_size = static_cast<int>(
        std::clamp<double>(prefill_gain_fraction * gain_seconds / seconds_per_token_, min_window, max_window_size_));
    if (plan.length > 0 && estimate_prefill_seconds(state.context, window_size) <= gain_seconds) {
        step_.planned_length = std::max(step_.planned_length, plan.length);
        step_.prefill_seconds += add_to_batch(proposal, window_size, proposal.limits) * seconds_per_token_;
        return;
    }
    const double prefill_seconds = estimate_prefill_seconds(state.context, min_window);
    const double cost_seconds =
        prefill_seconds + (prefill_seconds > 0 ? probe_draft_tokens : 1) * decode_costs_.estimate_seconds(1);
    if (cost_seconds > probe_budget_seconds_ - step_.probe_seconds) return;
    step_.probe_seconds += cost_seconds;
    const int length = std::min(std::max(proposal.limits.min_length, 1), proposal.limits.max_length);
    add_to_batch(proposal, min_window, {length, length});
}

/// Returns the number of prefill tokens scheduled, excluding steady_state_tokens.
int DraftModelProposer::add_to_batch(DraftProposal& proposal, int window_size, DraftLimits limits) {
    if (limits.max_length == 0) return 0;
    const SequencePlan& sequence = *proposal.sequence;
    State& state = get_state(sequence);
    DraftContext& context = state.context;
    if (shares_kv_cache_) {
        if (!context.share_target_cache(sequence.page_table, sequence.conv_state)) return 0;
    } else {
        if (should_restart(context, window_size)) context.reset_window(window_size, sequence.request->images);
        const int free_positions = model_.draft_model->max_context_length - context.get_window_size();
        limits.max_length = std::min(limits.max_length, free_positions + 1);
        if (!context.reserve_cache(limits.max_length)) return 0;
    }
    const int token_count = std::min(context.count_uncomputed_tokens(), steady_state_tokens + step_.prefill_budget);
    const int prefill_tokens = std::max(token_count - steady_state_tokens, 0);
    step_.prefill_budget -= prefill_tokens;
    batch_.push_back({&proposal, &state, limits, token_count});
    return prefill_tokens;
}

/// Removes the drafts whose next token would lower throughput below planned_rate. Returns false to stop decoding.
bool DraftModelProposer::prune_batch(int drafted_count) {
    const double verify_cost = step_.planned_rate * estimate_verify_seconds(drafted_count + 1);
    const auto compute_net_tokens = [&](const ActiveDraft& active) {
        return active.survival * active.state->acceptance.get_value() - verify_cost;
    };
    const auto is_too_short = [&](const ActiveDraft& active) { return drafted_count < active.limits.min_length; };
    std::erase_if(batch_, [&](const ActiveDraft& active) {
        const Draft& draft = active.proposal->model_draft;
        if (draft.size() < drafted_count || drafted_count == active.limits.max_length) return true;
        return drafted_count > 0 && (model_.tokenizer.is_eog(draft.tokens.back()) ||
                                     (!is_too_short(active) && compute_net_tokens(active) <= 0));
    });
    if (batch_.empty()) return false;
    // plan_drafts has already accounted for a first forward pass over all sequences.
    const int batch_size = static_cast<int>(batch_.size());
    if ((drafted_count == 0 && batch_size == step_.sequence_count) || std::ranges::any_of(batch_, is_too_short))
        return true;
    double total_net_tokens = 0;
    for (const ActiveDraft& active : batch_) total_net_tokens += compute_net_tokens(active);
    return total_net_tokens > step_.planned_rate * decode_costs_.estimate_seconds(batch_size);
}

/// Returns the target's time per sequence to verify the draft token at 1-based `draft_position`. Single measurements
/// are noisy, so positions up to planned_length use the average.
double DraftModelProposer::estimate_verify_seconds(int draft_position) const {
    const int sequence_count = step_.sequence_count;
    const auto estimate_pass = [&](int draft_length) {
        return step_.target_costs->estimate_seconds(sequence_count * (draft_length + 1)) / sequence_count;
    };
    const double average = (estimate_pass(step_.planned_length) - estimate_pass(0)) / step_.planned_length;
    if (draft_position <= step_.planned_length) return average;
    return std::max(average, estimate_pass(draft_position) - estimate_pass(draft_position - 1));
}

void DraftModelProposer::decode_one_token() {
    const auto start = Clock::now();
    int token_count = 0;
    inputs_.clear();
    for (auto& [proposal, state, limits, next_token_count, survival] : batch_) {
        inputs_.push_back({&state->context, &state->request, &proposal->model_draft, next_token_count});
        token_count += std::exchange(next_token_count, 1);
    }
    runner_.propose(inputs_);
    for (ActiveDraft& active : batch_) {
        const Draft& draft = active.proposal->model_draft;
        if (draft.size() > 0) active.survival *= draft.rates.back()->get_value();
    }

    const double seconds = get_elapsed_seconds(start);
    const int batch_size = static_cast<int>(batch_.size());
    if (token_count <= steady_state_tokens * batch_size) decode_costs_.record(batch_size, seconds);
    if (token_count >= min_window_size / 2 + batch_size)
        seconds_per_token_ = (seconds_per_token_ + std::min(seconds / token_count, 2 * seconds_per_token_)) / 2;
}

void DraftModelProposer::record_target_time(double seconds) {
    const double probe_seconds =
        min_window_size * seconds_per_token_ + probe_draft_tokens * decode_costs_.estimate_seconds(1);
    probe_budget_seconds_ =
        std::min(probe_budget_seconds_ + probe_time_fraction * seconds, max_budgeted_probes * probe_seconds);
}

void DraftModelProposer::update_acceptance(const DraftProposal& proposal, std::span<const TokenId> output,
                                           bool is_last) {
    constexpr double length_decay = 0.7;
    const SequencePlan& sequence = *proposal.sequence;
    if (is_last)
        mean_output_tokens_ =
            std::lerp(1.0 * sequence.generated_count + std::ssize(output), mean_output_tokens_, length_decay);
    proposal.model_draft.compare_with_output(output, [&](size_t /*index*/, bool is_accepted) {
        acceptance_.record(is_accepted);
        get_state(sequence).acceptance.record(is_accepted);
    });
    if (proposal.model_draft.verify_count == 0) return;
    const double saved_seconds =
        (std::ssize(output) - 1) * step_.target_costs->estimate_seconds(step_.sequence_count) / step_.sequence_count;
    probe_budget_seconds_ += saved_seconds - proposal.model_draft.verify_count * estimate_verify_seconds(1);
}

}  // namespace runnel
