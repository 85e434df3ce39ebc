#include "grammar/earley.h"

#include <algorithm>
#include <memory_resource>
#include <unordered_set>
#include <utility>

namespace runnel::grammar {

std::optional<EarleySets::Closure> EarleySets::compute_closure(const std::vector<Item>& items, size_t max_work) {
    Closure closure;
    std::vector<WaitingItem> waiting;
    std::vector<Item> pending = items;
    const auto hash_item = [](const Item& item) noexcept {
        constexpr uint64_t multiplier = 0x9E3779B97F4A7C15;
        return static_cast<size_t>(((item.nfa_state * multiplier ^ item.rule) * multiplier ^ item.origin) * multiplier);
    };
    std::pmr::monotonic_buffer_resource arena;
    std::pmr::unordered_set<Item, decltype(hash_item)> seen(4 * items.size(), &arena);
    for (; !pending.empty(); ++closure.work) {
        if (closure.work + pending.size() > max_work) return std::nullopt;
        const Item item = pending.back();
        pending.pop_back();
        if (!seen.insert(item).second) continue;
        const Nfa::State& state = gbnf_->get_nfa()[item.nfa_state];
        const auto move_dot = [&item](uint32_t nfa_state) { return Item{nfa_state, item.rule, item.origin}; };
        if (state.kind == Nfa::State::Kind::Split) {
            pending.insert(pending.end(), {move_dot(state.next), move_dot(state.operand)});
        } else if (state.kind == Nfa::State::Kind::Rule && state.next == Nfa::match_state) {
            // A tail call, so that right recursion adds no sets.
            pending.push_back(move_dot(gbnf_->get_start_state(state.operand)));
        } else if (state.kind == Nfa::State::Kind::Rule) {
            waiting.push_back({state.operand, move_dot(state.next)});
            pending.push_back({gbnf_->get_start_state(state.operand), state.operand, current_origin});
            if (gbnf_->is_nullable(state.operand)) pending.push_back(move_dot(state.next));
        } else if (state.kind != Nfa::State::Kind::Match) {
            closure.items.push_back(item);
        } else if (item.origin == root_origin) {
            closure.is_accepting = true;
        } else if (item.origin != current_origin) {  // completion; prediction has already advanced over an empty match
            for (auto [rule, next] : std::ranges::equal_range(*sets_[item.origin], item.rule, {}, &WaitingItem::rule)) {
                if (next.origin == current_origin) next.origin = item.origin;
                pending.push_back(next);
            }
        }
    }
    const uint32_t set_id = intern_set(std::move(waiting));
    for (Item& item : closure.items) {
        if (item.origin == current_origin) item.origin = set_id;
    }
    std::ranges::sort(closure.items);
    return closure;
}

uint32_t EarleySets::intern_set(std::vector<WaitingItem> waiting_items) {
    std::ranges::sort(waiting_items);
    const auto [entry, is_new] = set_ids_.try_emplace(std::move(waiting_items), sets_.size());
    if (is_new) {
        sets_.push_back(&entry->first);
        item_count_ += 1 + entry->first.size();
    }
    return entry->second;
}

void EarleySets::collect_garbage(std::vector<Item>& items) {
    std::vector<bool> is_reachable(sets_.size());
    const auto mark_reachable = [&](const Item& item) {
        if (item.origin < current_origin) is_reachable[item.origin] = true;
    };
    std::ranges::for_each(items, mark_reachable);
    for (size_t set = sets_.size(); set-- > 0;) {
        if (is_reachable[set]) std::ranges::for_each(*sets_[set], mark_reachable, &WaitingItem::continuation);
    }

    EarleySets compacted(*gbnf_);
    std::vector<uint32_t> new_ids(sets_.size());
    const auto renumber = [&](Item& item) {
        if (item.origin < current_origin) item.origin = new_ids[item.origin];
    };
    for (size_t set = 0; set < sets_.size(); ++set) {
        if (!is_reachable[set]) continue;
        std::vector<WaitingItem> waiting_items = *sets_[set];
        std::ranges::for_each(waiting_items, renumber, &WaitingItem::continuation);
        new_ids[set] = compacted.intern_set(std::move(waiting_items));
    }
    std::ranges::for_each(items, renumber);
    *this = std::move(compacted);
}

}  // namespace runnel::grammar
