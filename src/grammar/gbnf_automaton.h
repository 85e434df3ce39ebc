#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "base/token.h"
#include "grammar/dfa.h"
#include "grammar/earley.h"
#include "grammar/partial_character.h"
#include "grammar/step_budget.h"

namespace runnel::grammar {

/// The automaton's position after a viable prefix of the grammar. The default value is the start.
struct GbnfPosition {
    uint32_t state = 0;  ///< after the last complete character
    PartialCharacter partial;

    bool operator==(const GbnfPosition&) const = default;
};

/// A lazily built DFA whose states are sets of Earley items. In a cached state, a byte costs one binary search. Queries
/// modify the cache, so each sequence needs its own automaton. Every query is exact or throws ConstraintLimitError.
class GbnfAutomaton {
public:
    /// `gbnf` must outlive the automaton.
    explicit GbnfAutomaton(const Gbnf& gbnf);
    GbnfAutomaton(const GbnfAutomaton&) = delete;
    GbnfAutomaton& operator=(const GbnfAutomaton&) = delete;

    /// Sets `to` to the position after `byte`. Returns false if the grammar does not allow `byte` at `from`.
    bool consume_byte(GbnfPosition from, char byte, GbnfPosition& to);

    /// Returns the position after `token`, matched as a token terminal or as text. `after_text` is the position after
    /// the token's bytes, or nullopt if the grammar rejects them.
    std::optional<GbnfPosition> consume_token(GbnfPosition from, TokenId token, std::optional<GbnfPosition> after_text);

    bool is_accepting(GbnfPosition position);
    std::optional<char> find_forced_byte(GbnfPosition position);

    struct TokenTerminals {
        std::map<TokenId, bool> listed;  ///< whether each token matches a token terminal
        bool allows_unlisted = false;    ///< true if a negated token terminal matches all other tokens
    };
    TokenTerminals find_token_terminals(GbnfPosition position);

    /// Returns whether every string over `characters` may follow `position`. False negatives are possible.
    bool accepts_any_text(GbnfPosition position, const CodePointSet& characters);

    /// Returns the budget to which each state is charged once, on its first use outside drafting.
    StepBudget& get_budget() { return budget_; }

    /// While `draft_budget` is set, new states are charged to it, so that drafting does not affect `get_budget()`.
    void set_draft_budget(std::optional<StepBudget> draft_budget) { draft_budget_ = draft_budget; }

    /// Declares that only `position` and the start are still needed, and garbage-collects the cache if it has grown.
    /// Returns true if it did, which invalidates all other positions. Throws Error if the input has too many parses.
    bool commit_position(GbnfPosition& position);

    /// Returns the work of expanding `state`. Throws Error if it exceeds `max_work` or the built-in limit per state.
    size_t check_work(uint32_t state, size_t max_work = SIZE_MAX);

    /// Returns the states that one character or token leads to from `state`.
    std::vector<uint32_t> list_successors(uint32_t state);

private:
    using Item = EarleySets::Item;

    // Work and sizes are in Earley items. An item takes a few dozen bytes and about 0.1 microseconds.
    static constexpr size_t max_state_work = 60'000;
    static constexpr size_t max_cached_work = 400'000;
    static constexpr size_t max_live_items = 500'000;
    static constexpr size_t state_overhead_items = 4;

    struct State {
        const std::vector<Item>* kernel = nullptr;  ///< the items after the last scan, before closure
        std::vector<Dfa::Edge> edges;               ///< sorted and disjoint
        std::vector<Item> token_items;
        size_t work = 0;  ///< 0 until the state is expanded
        bool is_charged = false;
        bool is_accepting = false;
    };

    uint32_t intern_state(std::vector<Item> kernel);
    const State& visit_state(uint32_t state);
    void expand_state(State& state);
    Item advance_item(Item item) const;

    const Gbnf& gbnf_;
    EarleySets sets_;
    std::map<std::vector<Item>, uint32_t> state_ids_;
    std::deque<State> states_;
    size_t charged_work_ = 0;  ///< total for `states_`; also bounds their memory
    StepBudget budget_;
    std::optional<StepBudget> draft_budget_;
};

}  // namespace runnel::grammar
