#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "grammar/gbnf.h"

namespace runnel::grammar {

/// An Earley recognizer without a chart. For each input position it stores only the items that wait for a nonterminal,
/// and it interns these sets. Positions that accept the same suffixes therefore tend to have equal items, which lets
/// GbnfAutomaton cache them as one state.
class EarleySets {
public:
    /// An Earley item. `nfa_state` is the dot within `rule`; `origin` is the id of the set that predicted `rule`.
    struct Item {
        uint32_t nfa_state = 0;
        uint32_t rule = 0;
        uint32_t origin = 0;

        auto operator<=>(const Item&) const = default;
    };

    /// The result of applying prediction and completion until no new item appears.
    struct Closure {
        std::vector<Item> items;  ///< the items that scan a character or a token, sorted
        bool is_accepting = false;
        size_t work = 0;
    };

    explicit EarleySets(const Gbnf& gbnf) : gbnf_(&gbnf) {}

    Item make_start_item() const { return {gbnf_->get_start_state(Gbnf::root_rule), Gbnf::root_rule, root_origin}; }

    /// Returns the closure of `items`, or nullopt if computing it would process more than `max_work` items.
    std::optional<Closure> compute_closure(const std::vector<Item>& items, size_t max_work);

    /// Removes the sets that are unreachable from the origins of `items`, renumbers the others and updates `items`.
    void collect_garbage(std::vector<Item>& items);

    /// Returns the number of stored items, plus one per set.
    size_t size() const { return item_count_; }

private:
    /// An item that advances to `continuation` when `rule` completes.
    struct WaitingItem {
        uint32_t rule = 0;
        Item continuation;

        auto operator<=>(const WaitingItem&) const = default;
    };

    // Special values of Item::origin: the start rule, and the set that compute_closure is building.
    static constexpr uint32_t root_origin = UINT32_MAX;
    static constexpr uint32_t current_origin = UINT32_MAX - 1;

    uint32_t intern_set(std::vector<WaitingItem> waiting_items);

    const Gbnf* gbnf_;
    std::map<std::vector<WaitingItem>, uint32_t> set_ids_;
    std::vector<const std::vector<WaitingItem>*> sets_;  ///< each sorted; origins refer to it or earlier sets
    size_t item_count_ = 0;
};

}  // namespace runnel::grammar
