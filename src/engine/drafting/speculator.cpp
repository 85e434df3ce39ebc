#include "engine/drafting/speculator.h"

#include <algorithm>
#include <format>
#include <ranges>

#include "engine/clock.h"
#include "engine/drafting/draft_model_proposer.h"
#include "engine/drafting/dspark_proposer.h"

namespace runnel {
namespace {

struct NgramBucket {
    int min_length;  ///< matching tokens before the draft token
    double prior_rate;
};

constexpr std::array<NgramBucket, 7> ngram_buckets{
    {{2, 0.2}, {3, 0.35}, {4, 0.5}, {5, 0.6}, {7, 0.75}, {11, 0.85}, {19, 0.92}}};

int compute_max_draft_tokens(const LoadedModel& model, const SpeculationOptions& options) {
    constexpr int default_length = 8;
    if (!options.is_enabled) return 0;
    if (!model.drafter) return std::clamp(options.max_draft_tokens.value_or(default_length), 0, max_rollback_tokens);
    const int limit = std::min(model.drafter->get_max_draft_tokens(), max_rollback_tokens);
    return std::clamp(options.max_draft_tokens.value_or(limit), 0, limit);
}

}  // namespace

Speculator::Speculator(LoadedModel& model, MemoryBudget& budget, const EngineOptions& options, LogSink log)
    : options_(options.speculation),
      max_invariant_rows_(model.backend->get_capabilities().max_invariant_rows),
      max_draft_tokens_(compute_max_draft_tokens(model, options_)),
      log_(std::move(log)) {
    if (model.drafter) proposer_ = std::make_unique<DsparkProposer>(model, options_);
    if (model.draft_model) {
        DraftModelProfile profile = profile_draft_model(model, options.log);
        proposer_ = std::make_unique<DraftModelProposer>(model, budget, options_, std::move(profile));
    }
    for (size_t i = 0; i < ngram_buckets.size(); ++i) ngram_rates_[i] = AcceptanceRate(ngram_buckets[i].prior_rate);
}

std::span<const DraftProposal> Speculator::propose(const StepPlan& plan) {
    constexpr double min_tokens_per_sequence = 0.4;  // the expected accepted tokens that outweigh overlapping
    const int sequence_count = plan.decode_count;
    proposals_.resize(std::max<size_t>(proposals_.size(), sequence_count));
    const std::span<DraftProposal> proposals = std::span(proposals_).first(sequence_count);
    const int min_length = std::min(options_.min_draft_tokens, max_draft_tokens_);
    for (const auto& [proposal, sequence] : std::views::zip(proposals, plan.sequences)) {
        proposal.sequence = &sequence;
        const int max_length = sequence.max_draft_tokens;
        proposal.limits = max_length < min_length ? DraftLimits() : DraftLimits{min_length, max_length};
        proposal.lookup_draft.clear();
        proposal.model_draft.clear();
    }
    // The last token of an overlapping step is unknown, so its lookups only serve expects_drafts().
    const bool is_overlapping = sequence_count > 0 && plan.sequences.front().has_device_input();
    proposal_count_ = is_overlapping ? 0 : sequence_count;
    expects_drafts_ = proposer_ != nullptr;
    if (max_draft_tokens_ == 0 || sequence_count == 0) return {};
    // Run a non-speculative step whenever the baseline cost for this batch size is unknown or has expired.
    if (!options_.is_fixed && (plan.prefill_token_count > 0 || !target_costs_.is_measured(sequence_count))) return {};

    double expected_tokens = 0;
    for (DraftProposal& proposal : proposals) {
        const int max_length = is_overlapping ? max_draft_tokens_ : proposal.limits.max_length;
        if (!(proposer_ && options_.is_fixed)) propose_ngram(*proposal.sequence, max_length, proposal.lookup_draft);
        expected_tokens += proposal.lookup_draft.estimate_accepted_tokens();
    }
    expects_drafts_ |=
        sequence_count < max_invariant_rows_ && expected_tokens > min_tokens_per_sequence * sequence_count;
    if (is_overlapping) return {};
    const auto start = Clock::now();
    if (proposer_) proposer_->propose(proposals, target_costs_);
    select_drafts(proposals, get_elapsed_seconds(start));
    limit_draft_rows(proposals, plan.prefill_token_count);
    return proposals;
}

void Speculator::propose_ngram(const SequencePlan& sequence, int max_length, Draft& draft) {
    if (max_length == 0) return;
    if (sequence.request->constraint) {
        for (const TokenId token : sequence.request->constraint->get_forced_tokens()) {
            if (draft.size() < max_length) draft.append_token(token, forced_token_rate_);
        }
        if (draft.size() > 0) return;
    }
    const int token_count = static_cast<int>(sequence.tokens.size());
    const NgramIndex::Match match = sequence.draft_state->ngram_index.find_match(sequence.tokens);
    for (int i = 0; i < max_length && match.length > 0; ++i) {
        size_t bucket = ngram_buckets.size() - 1;
        while (ngram_buckets[bucket].min_length > match.length + i) --bucket;
        const int source = match.next_position + i;  // a match with a short period continues into the draft itself
        draft.append_token(source < token_count ? sequence.tokens[source] : draft.tokens[source - token_count],
                           ngram_rates_[bucket]);
    }
}

/// Selects lookup_draft or model_draft for each proposal, and how many of its tokens to verify.
void Speculator::select_drafts(std::span<DraftProposal> proposals, double draft_seconds) {
    drafts_.clear();
    for (DraftProposal& proposal : proposals) {
        proposal.uses_model_draft =
            proposal.lookup_draft.size() == 0 ||
            proposal.model_draft.estimate_accepted_tokens() > proposal.lookup_draft.estimate_accepted_tokens();
        proposal.get_draft().verify_count = proposal.get_draft().size();
        drafts_.push_back(&proposal.get_draft());
    }
    if (!options_.is_fixed) selector_.select_verify_counts(drafts_, target_costs_, draft_seconds);
}

void Speculator::limit_draft_rows(std::span<DraftProposal> proposals, int prefill_tokens) {
    // Drafts must not grow the batch beyond the size up to which the backend is batch-invariant.
    int spare_rows = std::max(max_invariant_rows_ - static_cast<int>(proposals.size()) - prefill_tokens, 0);
    for (DraftProposal& proposal : proposals) {
        Draft& draft = proposal.get_draft();
        const int min_length = proposal.limits.min_length;
        const int requested =
            draft.verify_count > 0 ? std::min({std::max(draft.verify_count, min_length), draft.size(), spare_rows}) : 0;
        draft.verify_count = requested < min_length ? 0 : requested;
        spare_rows -= draft.verify_count;
    }
}

void Speculator::on_forward_pass(const StepPlan& plan, const ForwardBatch& batch) {
    if (proposer_) proposer_->on_forward_pass(plan, batch);
}

void Speculator::on_step_output(const StepOutput& output, bool is_latest) noexcept try {
    if (output.sequences.empty()) return;
    if (output.prefill_token_count == 0) target_costs_.record(output.decode_row_count, output.forward_seconds);
    if (proposer_) proposer_->record_target_time(output.forward_seconds);
    for (int i = 0; is_latest && i < proposal_count_; ++i) update_acceptance(proposals_[i], output.sequences[i]);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): sampled tokens must not be lost; only drafts worsen
}

void Speculator::update_acceptance(const DraftProposal& proposal, const SequenceOutput& result) {
    output_tokens_.assign_range(result.sampled.tokens | std::views::transform(&GeneratedToken::token));
    const std::span<const TokenId> output = output_tokens_;
    const bool is_last = result.ends_turn || std::ssize(output) == proposal.sequence->remaining_count;
    proposal.lookup_draft.compare_with_output(
        output, [&](size_t i, bool is_accepted) { proposal.lookup_draft.rates[i]->record(is_accepted); });
    proposal.model_draft.compare_with_output(output, [&](size_t i, bool is_accepted) {
        proposal.model_draft.rates[i]->record(is_accepted);
        check_drafter_acceptance(is_accepted);
    });
    if (proposer_) proposer_->update_acceptance(proposal, output, is_last);
}

void Speculator::request_eviction() noexcept {
    if (proposer_) proposer_->request_eviction();
}

void Speculator::check_drafter_acceptance(bool is_accepted) {
    constexpr int min_drafted_count = 10;
    ++drafted_count_;
    accepted_count_ += is_accepted ? 1 : 0;
    if (has_warned_ || drafted_count_ < min_drafted_count || 10 * accepted_count_ > drafted_count_) return;
    has_warned_ = true;
    log_(std::format("warning: draft acceptance is {}/{}; the drafter may not match the model", accepted_count_,
                     drafted_count_));
}

}  // namespace runnel
