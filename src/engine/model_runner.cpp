#include "engine/model_runner.h"

#include <algorithm>

namespace runnel {

ModelRunner::ModelRunner(LoadedModel& model, MemoryBudget& budget, const EngineOptions& options, LogSink log)
    : model_(model),
      sampler_(model.backend->create_sampler(make_sampling_vocabulary(model.tokenizer, model.info.vocab_size))),
      speculator_(model, budget, options, std::move(log)),
      image_encoder_(model.vision_tower ? &*model.vision_tower : nullptr, budget) {
    for (Step& step : steps_) {
        step.heads.push_back(std::make_unique<ScoreHead>(model));
        step.heads.push_back(std::make_unique<TextHead>(model, *sampler_));
    }
}

void ModelRunner::submit(const StepPlan& plan) {
    Step& step = steps_[submitted_count_++ % steps_.size()];
    StepOutput& output = step.output;
    const auto start = Clock::now();
    output.encoder_results = image_encoder_.encode_tiles(plan.encoder_requests);
    output.encoder_seconds = get_elapsed_seconds(start);
    const std::span<const DraftProposal> proposals = speculator_.propose(plan);
    output.draft_seconds = get_elapsed_seconds(start) - output.encoder_seconds;

    batch_.clear();
    output.sequences.resize(plan.sequences.size());
    for (size_t i = 0; i < plan.sequences.size(); ++i) {
        const auto draft_tokens = i < proposals.size() ? proposals[i].get_tokens_to_verify() : std::span<TokenId>();
        add_slice(plan.sequences[i], draft_tokens);
        output.sequences[i].reset(static_cast<int>(draft_tokens.size()));
    }
    output.prefill_token_count = plan.prefill_token_count;
    output.decode_row_count = static_cast<int>(batch_.tokens.size()) - plan.prefill_token_count;
    step.start_time = Clock::now();
    can_overlap_ = false;
    if (plan.sequences.empty()) return;

    const Rows states = model_.decoder.forward(batch_);
    speculator_.on_forward_pass(plan, batch_);
    for (const auto& head : step.heads) head->submit(plan, batch_, states, output);
    can_overlap_ = sampler_->get_device_tokens() != nullptr && std::ssize(batch_.tokens) == plan.decode_count &&
                   !speculator_.expects_drafts();
}

void ModelRunner::add_slice(const SequencePlan& sequence, std::span<const TokenId> draft_tokens) {
    const int first_row = static_cast<int>(batch_.tokens.size());
    const int end = sequence.position + sequence.token_count;
    const int output_start =
        !sequence.scored_range.empty() ? sequence.scored_range.first : end - (sequence.samples_token ? 1 : 0);
    if (sequence.has_device_input()) {
        batch_.device_tokens = sampler_->get_device_tokens();
        batch_.tokens.push_back(no_token);
    } else {
        batch_.tokens.append_range(sequence.tokens.subspan(sequence.position, sequence.token_count));
    }
    batch_.add_slice(draft_tokens, {.position = sequence.position,
                                    .cached_token_count = sequence.cached_token_count,
                                    .page_table = sequence.page_table,
                                    .conv_state = sequence.conv_state,
                                    .adapter_scales = sequence.request->adapter_scales,
                                    .output_count = end - output_start + static_cast<int>(draft_tokens.size())});
    for (size_t i = 0; i < sequence.embeddings.size(); ++i) {
        const MultimodalInput& image = sequence.request->images[i];
        const int first = std::max(image.position, sequence.position);
        const int row_count = std::min(image.get_end(), end) - first;
        if (row_count <= 0) continue;
        const ConstRows rows = sequence.embeddings[i]->rows.slice(first - image.position, row_count);
        batch_.embeddings.push_back({first_row + first - sequence.position, rows});
    }
}

StepOutput& ModelRunner::collect() {
    Step& step = steps_[collected_count_++ % steps_.size()];
    StepOutput& output = step.output;
    // An asynchronous device starts a step only after the previous one, which was collected as soon as it finished.
    const auto start = std::max(step.start_time, last_collect_time_);
    output.forward_seconds = get_elapsed_seconds(start);
    if (!output.sequences.empty()) {
        for (const auto& head : step.heads) head->collect();
    }
    if (model_.info.capabilities.is_asynchronous) output.forward_seconds = get_elapsed_seconds(start);
    output.sampling_seconds = get_elapsed_seconds(start) - output.forward_seconds;
    speculator_.on_step_output(output, /*is_latest=*/collected_count_ == submitted_count_);
    last_collect_time_ = Clock::now();
    return output;
}

void ModelRunner::abort_steps() noexcept {
    collected_count_ = submitted_count_;
    sampler_->discard_pending();
}

}  // namespace runnel
