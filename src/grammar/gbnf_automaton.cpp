#include "grammar/gbnf_automaton.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/utf8.h"

namespace runnel::grammar {
GbnfAutomaton::GbnfAutomaton(const Gbnf& gbnf) : gbnf_(gbnf), sets_(gbnf) {
    intern_state({sets_.make_start_item()});
}

bool GbnfAutomaton::consume_byte(GbnfPosition from, char byte, GbnfPosition& to) {
    to = from;
    const std::optional<CodePointRange> range = to.partial.push_byte(byte);
    if (!range) return false;
    const std::span<const Dfa::Edge> edges = find_edges_from(visit_state(from.state).edges, range->first);
    if (edges.empty() || edges[0].range.first > range->last) return false;
    if (to.partial.empty()) to.state = edges[0].target;
    return true;
}

std::optional<GbnfPosition> GbnfAutomaton::consume_token(GbnfPosition from, TokenId token,
                                                         std::optional<GbnfPosition> after_text) {
    if (!from.partial.empty()) return after_text;
    std::vector<Item> kernel;
    for (const Item& item : visit_state(from.state).token_items) {
        const Nfa::State& nfa_state = gbnf_.get_nfa()[item.nfa_state];
        if (std::cmp_equal(nfa_state.operand, token) == (nfa_state.kind == Nfa::State::Kind::Token))
            kernel.push_back(advance_item(item));
    }
    if (kernel.empty()) return after_text;
    // Merge both parses, unless the text ends inside a character: one position cannot represent that.
    if (after_text && after_text->partial.empty()) kernel.append_range(*states_[after_text->state].kernel);
    return GbnfPosition{intern_state(std::move(kernel))};
}

bool GbnfAutomaton::is_accepting(GbnfPosition position) {
    return position.partial.empty() && visit_state(position.state).is_accepting;
}

std::optional<char> GbnfAutomaton::find_forced_byte(GbnfPosition position) {
    const State& state = visit_state(position.state);
    if (!state.token_items.empty() || state.edges.size() != 1) return std::nullopt;
    const auto [first, last] = state.edges[0].range;
    if (first != last) return std::nullopt;
    std::string character;
    utf8::append(character, first);
    return character[position.partial.total_bytes - position.partial.remaining_bytes];
}

GbnfAutomaton::TokenTerminals GbnfAutomaton::find_token_terminals(GbnfPosition position) {
    TokenTerminals terminals;
    if (!position.partial.empty()) return terminals;
    std::set<TokenId> excluded;
    for (const Item& item : visit_state(position.state).token_items) {
        const Nfa::State& nfa_state = gbnf_.get_nfa()[item.nfa_state];
        const auto token = static_cast<TokenId>(nfa_state.operand);
        if (nfa_state.kind == Nfa::State::Kind::Token) {
            terminals.listed[token] = true;
        } else {
            excluded.insert(token);
        }
    }
    // Two different negated tokens together match every token.
    if (excluded.size() == 1) terminals.listed.try_emplace(*excluded.begin(), false);
    terminals.allows_unlisted = !excluded.empty();
    return terminals;
}

bool GbnfAutomaton::accepts_any_text(GbnfPosition position, const CodePointSet& characters) {
    constexpr size_t max_states = 8;
    std::vector<uint32_t> reached = {position.state};
    for (size_t i = 0; i < reached.size(); ++i) {
        if (!position.partial.empty() || reached.size() > max_states) return false;
        for (const auto [first, last] : characters) {
            char32_t first_uncovered = first;
            for (const auto& [range, target] : find_edges_from(visit_state(reached[i]).edges, first)) {
                if (range.first > first_uncovered || first_uncovered > last) break;
                first_uncovered = range.last + 1;
                if (!std::ranges::contains(reached, target)) reached.push_back(target);
            }
            if (first_uncovered <= last) return false;
        }
    }
    return true;
}

bool GbnfAutomaton::commit_position(GbnfPosition& position) {
    visit_state(position.state);
    if (charged_work_ < max_cached_work) return false;
    std::vector<Item> kernel = *states_[position.state].kernel;
    sets_.collect_garbage(kernel);
    if (sets_.size() > max_live_items) throw_too_ambiguous();
    states_.clear();
    state_ids_.clear();
    charged_work_ = 0;
    intern_state({sets_.make_start_item()});
    position.state = intern_state(std::move(kernel));
    return true;
}

size_t GbnfAutomaton::check_work(uint32_t state, size_t max_work) {
    if (states_[state].work == 0) expand_state(states_[state]);
    if (states_[state].work > std::min(max_work, max_state_work)) throw_too_ambiguous();
    return states_[state].work;
}

std::vector<uint32_t> GbnfAutomaton::list_successors(uint32_t state) {
    std::vector<uint32_t> targets;
    for (const Dfa::Edge& edge : visit_state(state).edges) targets.push_back(edge.target);
    for (const Item& item : visit_state(state).token_items) targets.push_back(intern_state({advance_item(item)}));
    return targets;
}

uint32_t GbnfAutomaton::intern_state(std::vector<Item> kernel) {
    if (!std::ranges::is_sorted(kernel)) std::ranges::sort(kernel);
    kernel.erase(std::unique(kernel.begin(), kernel.end()), kernel.end());
    const auto [entry, is_new] = state_ids_.try_emplace(std::move(kernel), states_.size());
    if (is_new) states_.push_back({&entry->first});
    return entry->second;
}

const GbnfAutomaton::State& GbnfAutomaton::visit_state(uint32_t state) {
    State& found = states_[state];
    if (found.is_charged) return found;
    const bool is_new = found.work == 0;
    const size_t work = check_work(state) + state_overhead_items * found.edges.size();
    if (draft_budget_) {
        if (is_new) draft_budget_->spend_units(work);
        return found;
    }
    budget_.spend_units(work);
    charged_work_ += work;
    found.is_charged = true;
    return found;
}

/// Computes the edges of `state`. Leaves `state.work` above `max_state_work` if that limit is exceeded.
void GbnfAutomaton::expand_state(State& state) {
    state.work = max_state_work + 1;
    const std::optional<EarleySets::Closure> closure = sets_.compute_closure(*state.kernel, max_state_work);
    if (!closure) return;
    std::vector<Dfa::Edge> overlapping;  // targets are indices into closure->items
    std::vector<Item> token_items;
    for (uint32_t i = 0; i < closure->items.size(); ++i) {
        const CodePointSet* characters = gbnf_.get_nfa()[closure->items[i].nfa_state].characters;
        if (!characters) {
            token_items.push_back(closure->items[i]);
            continue;
        }
        if (overlapping.size() + characters->size() > max_state_work) return;
        for (const CodePointRange range : *characters) overlapping.push_back({range, i});
    }
    WorkBudget budget(max_state_work - closure->work);
    std::vector<SubsetEdge> disjoint;
    try {
        disjoint = split_edges(overlapping, budget);
    } catch (const Error&) {
        return;
    }
    for (const auto& [range, indices] : disjoint) {
        std::vector<Item> kernel;
        kernel.reserve(indices.size());
        for (const uint32_t index : indices) kernel.push_back(advance_item(closure->items[index]));
        state.edges.push_back({range, intern_state(std::move(kernel))});
    }
    state.token_items = std::move(token_items);
    state.is_accepting = closure->is_accepting;
    state.work = closure->work + budget.get_spent_units();
}

EarleySets::Item GbnfAutomaton::advance_item(Item item) const {
    item.nfa_state = gbnf_.get_nfa()[item.nfa_state].next;
    return item;
}

}  // namespace runnel::grammar
