#include "engine/scheduler.h"

#include <algorithm>
#include <ranges>

#include "base/arithmetic.h"

namespace runnel {

using enum Sequence::Status;

Scheduler::Scheduler(PrefixCache& cache, DiskCache* disk_cache, ConvLayout conv_layout, Limits limits)
    : cache_(cache),
      disk_cache_(disk_cache),
      conv_layout_(std::move(conv_layout)),
      limits_(limits),
      pool_pages_(ceil_div(limits.context_length, tokens_per_page)),
      reserved_page_count_(std::clamp(pool_pages_ / 8, 2, 16)) {}

const StepPlan* Scheduler::schedule(const StepLimits& limits) {
    if (in_flight_count_ > 0) return schedule_overlapping_step() ? &plan_ : nullptr;
    const auto is_out_of_pages = [this](Sequence& sequence) {
        return !try_allocate_positions(sequence, sequence.size());
    };
    while (std::ranges::any_of(running_, is_out_of_pages)) preempt_sequence(select_preemption_victim());
    admit_waiting(std::min(limits_.max_sequences, limits.max_sequences));
    restore_from_disk();
    if (!running_.empty()) last_busy_time_ = Clock::now();

    plan_.sequences.clear();
    batch_.clear();
    for (Sequence& sequence : running_) {
        if (sequence.status == Decoding) add_to_plan(sequence, 1, limits.max_draft_tokens);
    }
    plan_.decode_count = static_cast<int>(batch_.size());
    schedule_encoder(limits.max_prefill_tokens);
    // The encoder takes half of the time that decoding sequences can wait.
    schedule_prefill(batch_.empty() ? limits.max_prefill_tokens
                                    : ceil_div(limits.max_prefill_tokens_while_decoding, encoding_.empty() ? 1 : 2));
    if (batch_.empty() && encoding_.empty()) return nullptr;
    ++in_flight_count_;
    return &plan_;
}

/// Plans the position after each sequence's pending token, unless the set of running sequences is about to change.
bool Scheduler::schedule_overlapping_step() {
    const bool can_admit = count_running() < limits_.max_sequences &&
                           std::ranges::any_of(groups_, [](const auto& group) { return !group.waiting.empty(); });
    const auto can_continue = [this](Sequence& sequence) {
        return !sequence.is_finished() && count_remaining_tokens(sequence) > 1 &&
               try_allocate_positions(sequence, sequence.size() + 1);
    };
    if (has_arrivals_ || can_admit || plan_.decode_count < count_running() ||
        !std::ranges::all_of(running_, can_continue))
        return false;
    plan_.sequences.clear();
    batch_.clear();
    for (Sequence& sequence : running_) {
        add_to_plan(sequence, 1);
        ++plan_.sequences.back().position;
    }
    ++in_flight_count_;
    return true;
}

/// Requests the images that start within `lookahead_tokens`. Sequences are served round-robin, one tile each.
void Scheduler::schedule_encoder(int lookahead_tokens) {
    plan_.encoder_requests.clear();
    encoding_.clear();
    std::vector<Sequence*> prefills;
    for (Sequence& sequence : running_) {
        if (sequence.status == Prefilling) prefills.push_back(&sequence);
    }
    std::ranges::stable_sort(prefills, {}, &Sequence::last_tile_ordinal);
    for (Sequence* const sequence : prefills) {
        for (size_t i = 0; i < sequence->request.images.size(); ++i) {
            const int distance = sequence->request.images[i].position - sequence->slot.computed_token_count;
            if (!sequence->needs_embeddings(i) || distance >= lookahead_tokens) continue;
            plan_.encoder_requests.push_back({&sequence->request, i});
            encoding_.push_back(sequence);
        }
    }
}

/// Splits `token_budget` among the prefilling sequences: a quarter to the oldest, then shortest first.
void Scheduler::schedule_prefill(int token_budget) {
    constexpr int max_tokens_while_reading = 64;  // disk pages are applied between steps, so steps must be short
    if (std::ranges::contains(running_, ReadingDisk, &Sequence::status))
        token_budget = std::min(token_budget, max_tokens_while_reading);
    std::vector<std::pair<Sequence*, int>> token_counts;
    for (Sequence& sequence : running_) {
        if (sequence.status == Prefilling && sequence.count_schedulable_tokens() > 0)
            token_counts.emplace_back(&sequence, 0);
    }
    const auto raise_count = [&token_budget](std::pair<Sequence*, int>& entry, int target_count) {
        auto& [sequence, count] = entry;
        const int added_count =
            std::clamp(std::min(target_count, sequence->count_schedulable_tokens()) - count, 0, token_budget);
        count += added_count;
        token_budget -= added_count;
    };
    if (!token_counts.empty()) raise_count(token_counts.front(), ceil_div(token_budget, 4));
    std::ranges::stable_sort(token_counts, {}, [](const auto& entry) { return entry.first->count_urgent_tokens(); });
    for (auto& entry : token_counts) raise_count(entry, entry.first->count_urgent_tokens());
    for (auto& entry : token_counts) raise_count(entry, INT_MAX);
    plan_.prefill_token_count = 0;
    for (const auto& [sequence, token_count] : token_counts) {
        if (token_count > 0) add_to_plan(*sequence, token_count);
        plan_.prefill_token_count += token_count;
    }
}

void Scheduler::add_to_plan(Sequence& sequence, int token_count, int max_draft_tokens) {
    // A step generates one token more than it accepts, so a draft leaves one position for that token.
    const int remaining_count = count_remaining_tokens(sequence);
    max_draft_tokens = std::clamp(remaining_count - 1, 0, max_draft_tokens);
    if (!try_allocate_positions(sequence, sequence.size() + max_draft_tokens))
        max_draft_tokens = sequence.page_table.size() * tokens_per_page - sequence.size();
    const int end = sequence.slot.computed_token_count + token_count;
    plan_.sequences.push_back({.request = &sequence.request,
                               .tokens = sequence.tokens,
                               .embeddings = sequence.image_embeddings,
                               .position = sequence.slot.computed_token_count,
                               .token_count = token_count,
                               .cached_token_count = sequence.slot.cached_token_count,
                               .scored_range = {sequence.scored_range.first, std::min(sequence.scored_range.end, end)},
                               .samples_token = end == sequence.size() && remaining_count > 0,
                               .generated_count = sequence.counts.generated_tokens,
                               .remaining_count = remaining_count,
                               .max_draft_tokens = max_draft_tokens,
                               .page_table = sequence.page_table.data(),
                               .conv_state = sequence.slot.conv_state.data<float>(),
                               .draft_state = &sequence.slot.draft_state});
    batch_.push_back(&sequence);
}

int Scheduler::count_remaining_tokens(const Sequence& sequence) const {
    return std::min(limits_.context_length - sequence.size(),
                    sequence.request.max_tokens.value_or(INT_MAX) - sequence.counts.generated_tokens);
}

/// Steps in flight have the same sequences and token counts, so plan_ describes the older one too.
void Scheduler::update(StepOutput& output) {
    --in_flight_count_;
    for (const auto& [sequence, plan, result] : std::views::zip(batch_, plan_.sequences, output.sequences)) {
        if (sequence->status == Finished) continue;  // it stopped in the previous step, after this one was scheduled
        try {
            sequence->slot.computed_token_count += plan.token_count;
            if (sequence->status == Prefilling) apply_prefill(*sequence, plan, result);
            apply_tokens(*sequence, result);
        } catch (const std::exception&) {
            sequence->fail(std::current_exception());
        }
    }
    for (const auto& [sequence, request, result] :
         std::views::zip(encoding_, plan_.encoder_requests, output.encoder_results)) {
        if (result.failure) sequence->fail(result.failure);
        if (result.embeddings) sequence->last_tile_ordinal = ++last_tile_ordinal_;
        sequence->image_embeddings[request.image_index] = std::move(result.embeddings);
    }
    // Last, because it can throw, and a sampled token has already advanced its constraint and must not be lost.
    for (Sequence* const sequence : batch_) cache_computed_tokens(*sequence);
}

void Scheduler::apply_prefill(Sequence& sequence, const SequencePlan& plan, SequenceOutput& output) {
    totals_.prompt_tokens += plan.token_count;
    for (const auto& [image, embeddings] : std::views::zip(sequence.request.images, sequence.image_embeddings)) {
        if (image.get_end() <= sequence.slot.computed_token_count) embeddings.reset();
    }
    if (output.sampled.failure) std::rethrow_exception(output.sampled.failure);
    if (const auto [first, end] = plan.scored_range; first < end) {
        sequence.scored_range.first = end;
        sequence.scores.append_range(std::exchange(output.scores, {}) | std::views::as_rvalue);
        const std::vector<float> logits = std::exchange(output.logits, {});
        const size_t row_size = logits.size() / (end - first);
        for (int i = 0; i < end - first && row_size > 0; ++i)
            sequence.listener->on_logits(first + i, std::span(logits).subspan(i * row_size, row_size));
    }
    if (sequence.count_uncomputed_tokens() > 0 || sequence.counts.generated_tokens > 0) return;
    sequence.counts.prompt_ms = 1000 * get_elapsed_seconds(*sequence.start_time);
    sequence.prefill_end_time = Clock::now();
    totals_.cached_tokens += sequence.counts.cached_tokens;
    if (sequence.request.prompt_logprobs) sequence.listener->on_scores(sequence.scores);
    if (!plan.samples_token) sequence.finish(FinishReason::Length);
}

void Scheduler::apply_tokens(Sequence& sequence, const SequenceOutput& output) {
    GenerationCounts& counts = sequence.counts;
    counts.drafted_tokens += output.draft_count;
    totals_.drafted_tokens += output.draft_count;
    totals_.draft_count += output.draft_count > 0 ? 1 : 0;
    for (const GeneratedToken& generated : output.sampled.tokens) {
        if (&generated != &output.sampled.tokens.front()) {
            ++sequence.slot.computed_token_count;
            ++counts.accepted_tokens;
            ++totals_.accepted_tokens;
        }
        sequence.tokens.push_back(generated.token);
        sequence.cache_keys.push_back({generated.token});
        counts.decode_tokens = counts.generated_tokens++;
        counts.generation_ms = 1000 * get_elapsed_seconds(sequence.prefill_end_time);
        ++totals_.generated_tokens;
        totals_.decode_tokens += sequence.status == Decoding ? 1 : 0;

        const bool should_continue = sequence.listener->on_token(generated, counts);
        const bool is_last = &generated == &output.sampled.tokens.back();
        if (is_last && output.ends_turn) return sequence.finish(FinishReason::EndOfTurn);
        if (!should_continue) return sequence.finish(FinishReason::Stopped);
        if (sequence.request.max_tokens == counts.generated_tokens) return sequence.finish(FinishReason::Length);
        if (sequence.size() >= limits_.context_length) return sequence.finish(FinishReason::ContextFull);
    }
    if (output.sampled.failure) return sequence.fail(output.sampled.failure);
    sequence.update_status();
}

void Scheduler::cache_computed_tokens(Sequence& sequence) {
    Sequence::Slot& slot = sequence.slot;
    const CacheKeys keys = sequence.get_computed_keys();
    const bool ends_prompt = slot.computed_token_count == sequence.counts.prompt_tokens;
    if (slot.needs_checkpoint && slot.computed_token_count == slot.cached_token_count) {
        slot.needs_checkpoint = false;
        save_checkpoint(sequence);
    } else if (ends_prompt) {
        cache_.insert_with_partial_page(sequence.page_table, keys);
    } else {
        cache_.insert_prefix(sequence.page_table, keys);
    }
    if (!sequence.scores.empty()) cache_.insert_scores(keys, sequence.scores, *sequence.request.prompt_logprobs);
    if (ends_prompt) sequence.scores = std::vector<ScoredToken>();
    if (disk_cache_ != nullptr) disk_cache_->save_pages(slot.disk_state, keys, sequence.page_table.data());
}

EngineStats Scheduler::get_stats() const {
    EngineStats stats = totals_;
    stats.running_count = count_running();
    stats.tokens_per_page = tokens_per_page;
    stats.pool_pages = pool_pages_;
    stats.used_pages = cache_.count_used_pages();
    stats.cached_pages = cache_.count_evictable_pages();
    stats.allocated_pages = cache_.count_allocated_pages();
    return stats;
}

}  // namespace runnel
