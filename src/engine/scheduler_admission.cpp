// The part of Scheduler that starts, preempts and removes sequences.

#include <algorithm>
#include <format>
#include <utility>

#include "base/arithmetic.h"
#include "engine/scheduler.h"

namespace runnel {

using enum Sequence::Status;

void Scheduler::add_groups(std::list<SequenceGroup> groups) noexcept {
    if (groups_.empty()) last_busy_time_ = Clock::now();
    for (SequenceGroup& group : groups) {
        group.arrival_index = next_arrival_index_++;
        for (Sequence& sequence : group.waiting) {
            sequence.group = &group;
            if (!sequence.request.cache_prompt) sequence.private_cache_id = ++last_private_cache_id_;
        }
    }
    has_arrivals_ |= !groups.empty();
    groups_.splice(groups_.end(), groups);
}

/// Returns the pages that `sequence` must leave free for short sequences.
int Scheduler::count_reserved_pages(const Sequence& sequence) const {
    return sequence.count_pages() > reserved_page_count_ ? reserved_page_count_ : 0;
}

int64_t Scheduler::compute_required_bytes(const Sequence& sequence, int page_count, int conv_state_count) const {
    return (page_count + count_reserved_pages(sequence)) * cache_.get_page_bytes() +
           conv_state_count * conv_layout_.get_state_bytes();
}

bool Scheduler::can_allocate(const Sequence& sequence, int page_count, int conv_state_count) {
    return cache_.count_used_pages() + page_count + count_reserved_pages(sequence) <=
               pool_pages_ + reserved_page_count_ &&
           cache_.can_allocate(compute_required_bytes(sequence, page_count, conv_state_count));
}

/// Extends the sequence's pages to `position_count` positions, unless that would require a preemption.
bool Scheduler::try_allocate_positions(Sequence& sequence, int position_count) {
    const int page_count = ceil_div(position_count, tokens_per_page) - sequence.page_table.size();
    if (page_count > 0 && !can_allocate(sequence, page_count)) return false;
    cache_.allocate_pages(sequence.page_table, position_count);
    return true;
}

/// Returns true if the next sequence of `group` would fit after preempting every sequence that it may preempt.
bool Scheduler::can_start_by_preempting(const SequenceGroup& group) {
    int kept_count = 0;
    int kept_pages = 0;  // counts shared pages twice, which can only delay `group` until older requests finish
    const SequenceGroup* previous = nullptr;
    for (const Sequence& other : running_) {
        const bool is_first = std::exchange(previous, other.group) != other.group;
        if (group.running_count == 0 && !(is_first && other.group->arrival_index < group.arrival_index)) continue;
        ++kept_count;
        kept_pages += other.page_table.size();
    }
    const Sequence& sequence = group.waiting.front();
    const int freed_pages = std::max(cache_.count_used_pages() - kept_pages, 0);
    // One spare page per running sequence prevents a long new sequence from being preempted immediately.
    const int spare_pages = count_reserved_pages(sequence) > 0 ? kept_count : 0;
    return can_allocate(sequence, group.required_pages + spare_pages - freed_pages, 1 - (count_running() - kept_count));
}

/// Returns the last-started sequence of the group with the highest running_count. Ties go to the highest arrival_index.
Scheduler::SequenceIterator Scheduler::select_preemption_victim() {
    auto victim = running_.begin();
    for (auto it = victim; it != running_.end(); ++it) {
        if (it->group->running_count >= victim->group->running_count) victim = it;
    }
    return victim;
}

void Scheduler::admit_waiting(int max_running) {
    for (Sequence& sequence : running_) sequence.slot.shared_prefix_length = 0;
    has_arrivals_ = false;
    bool is_any_blocked = false;
    // Each iteration tries to start one sequence of each group whose running_count equals `level`.
    for (int level = 0, max_level = 0; level <= max_level; ++level) {
        for (SequenceGroup& group : groups_) {
            if (count_running() >= max_running && select_preemption_victim()->group->running_count <= level + 1) return;
            if (group.running_count == level && !group.waiting.empty() && !group.waiting.front().is_finished()) {
                // Only the first blocked group repeats its prefix match, which keeps a long queue cheap.
                const bool is_blocked = is_any_blocked && group.required_pages > 0 && !can_start_by_preempting(group);
                if (!is_blocked && !try_start_sequence(group, max_running)) is_any_blocked |= group.required_pages > 0;
            }
            max_level = std::max(max_level, group.running_count);
        }
    }
}

bool Scheduler::try_start_sequence(SequenceGroup& group, int max_running) {
    Sequence& sequence = group.waiting.front();
    if (group.prefix_producer != nullptr &&
        group.prefix_producer->slot.computed_token_count < group.shared_prefix_length) {
        group.prefix_producer->add_prefix_waiter(group.shared_prefix_length);
        return false;
    }
    try {
        sequence.build_cache_keys();
        if (!sequence.scores.empty()) {
            cache_.extend_scores(sequence.cache_keys, sequence.scores, *sequence.request.prompt_logprobs);
            sequence.scored_range.first = static_cast<int>(sequence.scores.size()) - 1;
        }
        const CacheKeys reusable_keys = CacheKeys(sequence.cache_keys).first(sequence.get_output_start());
        for (;; preempt_sequence(select_preemption_victim())) {
            const PrefixCache::Match match = cache_.match_prefix(reusable_keys, conv_layout_.get_lookback());
            group.required_pages = 0;
            if (wait_for_prefix_producer(group, match.length)) return false;
            group.required_pages = sequence.count_pages() - match.referenced_pages;
            if (!can_start_by_preempting(group)) break;
            const int spare_pages = count_reserved_pages(sequence) > 0 ? count_running() : 0;
            if (count_running() < max_running && can_allocate(sequence, group.required_pages + spare_pages, 1)) {
                start_sequence(sequence, match);
                return true;
            }
            if (running_.empty()) break;
        }
        const bool has_timed_out = running_.empty() && Clock::now() - last_busy_time_ >= limits_.memory_wait_timeout;
        handle_allocation_failure(sequence, has_timed_out);
    } catch (const std::exception&) {
        cache_.release_pages(sequence.page_table);
        sequence.slot = {};
        // The first failure may be a lost race for memory, or free pages in slabs that are still in use.
        cache_.evict(INT64_MAX);
        if (std::exchange(sequence.has_failed_start, true)) sequence.fail(std::current_exception());
    }
    return false;
}

/// Returns true, and records the producer, if a running prefill will cache enough tokens beyond `cached_length`.
bool Scheduler::wait_for_prefix_producer(SequenceGroup& group, int cached_length) {
    const Sequence& sequence = group.waiting.front();
    const bool needs_scores = !sequence.scores.empty();
    const auto keys =
        CacheKeys(sequence.cache_keys).first(needs_scores ? sequence.size() : sequence.get_output_start());
    const int min_length = std::max(cached_length, conv_layout_.get_lookback()) + 8;
    for (Sequence& other : running_) {
        if (other.counts.generated_tokens > 0) continue;
        if (needs_scores && other.request.prompt_logprobs < sequence.request.prompt_logprobs) continue;
        // Full pages are shared as they are computed; the last, partial page when the prefill ends.
        const int common_length = count_common_prefix(keys, other.cache_keys);
        const bool shares_last_page = other.size() <= round_up(common_length, tokens_per_page);
        const int shared_length = shares_last_page ? other.size() : common_length - common_length % tokens_per_page;
        if (std::min(common_length, shared_length) <= std::max(min_length, other.slot.cached_token_count)) continue;
        if (other.slot.computed_token_count >= shared_length) continue;
        group.prefix_producer = &other;
        group.shared_prefix_length = shared_length;
        other.add_prefix_waiter(group.shared_prefix_length);
        return true;
    }
    return false;
}

/// Finishes `sequence` if it can never fit in memory or `has_timed_out`. Otherwise asks other caches to free memory.
void Scheduler::handle_allocation_failure(Sequence& sequence, bool has_timed_out) {
    const int64_t required = compute_required_bytes(sequence, sequence.count_pages(), 1);
    if (cache_.can_allocate(required)) return;  // the page pool is full, not the memory budget
    MemoryBudget& budget = cache_.get_budget();
    const int64_t capacity = budget.get_capacity() - sequence.listener->get_reserved_bytes();
    if (required <= capacity && !has_timed_out)
        return budget.request_eviction(required - budget.get_available_bytes(required));
    // Freeing the scratch that a large forward pass retained may be sufficient.
    const bool is_first_attempt = !std::exchange(sequence.has_released_scratch, true);
    if (is_first_attempt && required > capacity && required <= capacity + cache_.get_memory().count_scratch_bytes())
        return cache_.get_memory().release_scratch();
    if (required > capacity && sequence.counts.generated_tokens > 0) return sequence.finish(FinishReason::ContextFull);
    const std::string description = std::format("a context of {} tokens", sequence.size());
    sequence.fail(std::make_exception_ptr(
        MemoryBudgetExceeded(description, required, capacity, budget.get_available_bytes(required))));
}

void Scheduler::start_sequence(Sequence& sequence, const PrefixCache::Match& match) {
    Sequence::Slot& slot = sequence.slot;
    slot.conv_state = conv_layout_.allocate_state(cache_.get_memory());
    slot.cached_token_count = match.length;
    slot.computed_token_count = match.resume_position;
    if (!match.conv_state.empty()) {
        conv_layout_.restore_checkpoint(cache_.get_memory(), match.conv_state, slot.conv_state.data<float>(),
                                        match.resume_position);
    }
    // Saving the state at a branch point costs this prompt one extra step, and spares later prompts the recomputation.
    slot.needs_checkpoint =
        sequence.request.cache_prompt && match.length - match.resume_position > conv_layout_.get_lookback() / 2;
    cache_.acquire_pages(sequence.page_table, match);
    cache_.allocate_pages(sequence.page_table, sequence.size());
    slot.conv_state_reservation = MemoryReservation(cache_.get_budget(), conv_layout_.get_state_bytes());
    if (disk_cache_ != nullptr && sequence.request.cache_prompt)
        slot.disk_state = disk_cache_->open_sequence(sequence.cache_keys, match.length, sequence.get_output_start());
    slot.is_resumed = sequence.start_time.has_value();
    if (!slot.is_resumed) {
        sequence.start_time = Clock::now();
        sequence.counts.cached_tokens = slot.computed_token_count;
    }
    sequence.has_failed_start = sequence.has_released_scratch = false;
    sequence.update_status();
    if (slot.disk_state.is_reading()) sequence.status = ReadingDisk;

    SequenceGroup& group = *sequence.group;
    const auto arrived_later = [&](const Sequence& other) { return other.group->arrival_index > group.arrival_index; };
    running_.splice(std::ranges::find_if(running_, arrived_later), group.waiting, group.waiting.begin());
    ++group.running_count;
    group.required_pages = 0;
    group.prefix_producer = nullptr;
}

void Scheduler::restore_from_disk() {
    const auto is_reading = [](const Sequence& sequence) { return sequence.status == ReadingDisk; };
    if (!running_.empty() && std::ranges::all_of(running_, is_reading)) disk_cache_->wait_for_pages();
    for (Sequence& sequence : running_) {
        if (!is_reading(sequence)) continue;
        Sequence::Slot& slot = sequence.slot;
        const int restored_count =
            disk_cache_->restore_pages(slot.disk_state, slot.cached_token_count, sequence.page_table.data());
        slot.cached_token_count = std::min(restored_count, sequence.get_output_start());
        slot.computed_token_count =
            std::max(slot.computed_token_count, slot.cached_token_count - conv_layout_.get_lookback());
        if (!slot.is_resumed) sequence.counts.cached_tokens = slot.computed_token_count;
        if (!slot.disk_state.is_reading()) sequence.update_status();
        cache_.insert_prefix(sequence.page_table, sequence.get_computed_keys());
    }
}

/// Caches the computed positions, and the convolution state after them unless it is still being recomputed.
void Scheduler::save_checkpoint(Sequence& sequence) {
    const Sequence::Slot& slot = sequence.slot;
    std::vector<float> conv_state;
    if (slot.computed_token_count >= slot.cached_token_count) {
        conv_state =
            conv_layout_.save_checkpoint(cache_.get_memory(), slot.conv_state.data<float>(), slot.computed_token_count);
    }
    cache_.insert_with_partial_page(sequence.page_table, sequence.get_computed_keys(), std::move(conv_state));
}

void Scheduler::cache_sequence(Sequence& sequence) noexcept try {
    save_checkpoint(sequence);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): uncached positions are recomputed
}

void Scheduler::requeue_sequence(SequenceIterator it) noexcept {
    if (disk_cache_ != nullptr) disk_cache_->close_sequence(it->slot.disk_state);
    cache_.release_pages(it->page_table);
    it->slot = {};
    if (it->status != Finished) it->status = Waiting;
    for (SequenceGroup& waiter : groups_) {
        if (waiter.prefix_producer == &*it) waiter.prefix_producer = nullptr;
    }
    SequenceGroup& group = *it->group;
    --group.running_count;
    group.required_pages = 0;
    group.prefix_producer = nullptr;
    // Finished sequences must stay at the front, where take_finished looks for them.
    const auto position = std::ranges::find_if_not(group.waiting, &Sequence::is_finished);
    group.waiting.splice(position, running_, it);
}

void Scheduler::preempt_sequence(SequenceIterator it) noexcept {
    cache_sequence(*it);
    requeue_sequence(it);
    ++totals_.preemption_count;
}

std::list<Sequence> Scheduler::take_finished() noexcept {
    for (auto next = running_.begin(); next != running_.end() && in_flight_count_ == 0;) {
        const auto it = next++;
        if (!it->is_finished()) continue;
        cache_sequence(*it);
        requeue_sequence(it);
    }
    std::list<Sequence> finished;
    for (SequenceGroup& group : groups_) {
        std::list<Sequence>& waiting = group.waiting;
        const auto first_unfinished = std::ranges::find_if_not(waiting, &Sequence::is_finished);
        finished.splice(finished.end(), waiting, waiting.begin(), first_unfinished);
    }
    groups_.remove_if([](const SequenceGroup& other) { return other.running_count == 0 && other.waiting.empty(); });
    for (Sequence& sequence : finished) {
        if (sequence.status != Finished) sequence.finish(FinishReason::Cancelled);
        if (!sequence.request.cache_prompt && !sequence.cache_keys.empty())
            cache_.erase_prefixes(sequence.cache_keys.front());
    }
    return finished;
}

void Scheduler::abort_steps(const std::exception_ptr& failure) noexcept {
    in_flight_count_ = 0;
    while (!running_.empty()) {
        if (failure && running_.back().status != Finished) running_.back().fail(failure);
        requeue_sequence(std::prev(running_.end()));
    }
}

void Scheduler::cancel_all() noexcept {
    for (const Sequence& sequence : running_) sequence.listener->cancel();
    for (const SequenceGroup& group : groups_) {
        for (const Sequence& sequence : group.waiting) sequence.listener->cancel();
    }
}

}  // namespace runnel
