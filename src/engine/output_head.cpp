#include "engine/output_head.h"

#include <ranges>

#include "ops/sampling/logprobs.h"

namespace runnel {

void ScoreHead::submit(const StepPlan& plan, const ForwardBatch& batch, Rows states, StepOutput& output) {
    int row = 0;
    for (const auto& [sequence, slice, result] : std::views::zip(plan.sequences, batch.slices, output.sequences)) {
        const auto [first, end] = sequence.scored_range;
        if (first < end) score_rows(sequence, states.slice(row, end - first), result);
        row += slice.output_count;
    }
}

void ScoreHead::score_rows(const SequencePlan& sequence, Rows states, SequenceOutput& output) try {
    const std::optional<int> alternative_count = sequence.request->prompt_logprobs;
    output.scores.resize(alternative_count ? states.row_count : 0);
    for (int first = 0; first < states.row_count; first += max_logit_rows) {
        const SequenceSlice slice{.row_count = std::min(states.row_count - first, max_logit_rows),
                                  .adapter_scales = sequence.request->adapter_scales};
        const Rows logits = model_.decoder.compute_logits(states.slice(first, slice.row_count), {&slice, 1});
        if (!alternative_count) {
            output.logits.append_range(std::span(logits.data, logits.size()));
            continue;
        }
        model_.backend->get_pool().parallel_for(logits.row_count, [&](int row, int /*thread*/) {
            const TokenId token = sequence.tokens[sequence.scored_range.first + first + row + 1];
            GeneratedToken scored = compute_logprobs(logits[row], token, *alternative_count);
            output.scores[first + row] = {token, scored.logprob, compute_rank(logits[row], token),
                                          std::move(scored.alternatives)};
        });
    }
} catch (const std::exception&) {
    output.sampled.failure = std::current_exception();
}

void TextHead::submit(const StepPlan& plan, const ForwardBatch& batch, Rows states, StepOutput& output) {
    outputs_.clear();
    slices_.clear();
    chains_.clear();
    int end_row = 0;
    int sampled_count = 0;
    for (const auto& [sequence, slice, result] : std::views::zip(plan.sequences, batch.slices, output.sequences)) {
        end_row += slice.output_count;
        if (!sequence.samples_token || result.sampled.failure) continue;
        const int row_count = 1 + result.draft_count;
        model_.backend->move_rows(states, end_row - row_count, row_count, sampled_count);
        outputs_.push_back(&result);
        slices_.push_back({.first_row = sampled_count, .row_count = row_count, .adapter_scales = slice.adapter_scales});
        chains_.push_back({sequence.request->to_sampling_request(sequence.tokens), sampled_count,
                           std::span(batch.tokens).subspan(slice.first_row + sequence.token_count, result.draft_count),
                           sequence.has_device_input()});
        sampled_count += row_count;
    }
    results_.resize(chains_.size());
    sampler_.submit(model_.decoder.compute_device_logits(states.slice(0, sampled_count), slices_), chains_, results_);
}

void TextHead::collect() {
    sampler_.collect();
    for (const auto& [result, output] : std::views::zip(results_, outputs_)) {
        output->ends_turn = !result.tokens.empty() && model_.tokenizer.is_eog(result.tokens.back().token);
        std::swap(output->sampled, result);  // keeps the storage of both
    }
}

}  // namespace runnel
