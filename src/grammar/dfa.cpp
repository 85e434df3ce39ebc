#include "grammar/dfa.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/utf8.h"
#include "grammar/work_budget.h"

namespace runnel::grammar {
namespace {

/// Returns the predecessors of each state, with one entry per edge.
std::vector<std::vector<uint32_t>> compute_predecessors(const std::vector<Dfa::State>& states) {
    std::vector<std::vector<uint32_t>> predecessors(states.size());
    for (uint32_t i = 0; i < states.size(); ++i) {
        for (const Dfa::Edge& edge : states[i].edges) predecessors[edge.target].push_back(i);
    }
    return predecessors;
}

void compute_distances(std::vector<Dfa::State>& states) {
    const std::vector<std::vector<uint32_t>> predecessors = compute_predecessors(states);
    std::vector<uint32_t> queue;
    for (uint32_t i = 0; i < states.size(); ++i) {
        states[i].distance = states[i].accepting ? 0 : Dfa::dead_state;
        if (states[i].accepting) queue.push_back(i);
    }
    for (size_t next = 0; next < queue.size(); ++next) {
        const uint32_t reached = queue[next];
        for (const uint32_t predecessor : predecessors[reached]) {
            if (states[predecessor].distance != Dfa::dead_state) continue;
            states[predecessor].distance = states[reached].distance + 1;
            queue.push_back(predecessor);
        }
    }
}

void remove_surrogates(std::vector<Dfa::Edge>& edges) {
    if (edges.empty() || edges.back().range.last < first_high_surrogate) return;
    constexpr char32_t before = first_high_surrogate - 1;
    constexpr char32_t after = last_surrogate + 1;
    std::vector<Dfa::Edge> kept;
    for (const auto& [range, target] : edges) {
        if (range.first <= before) kept.push_back({{range.first, std::min(range.last, before)}, target});
        if (range.last >= after) kept.push_back({{std::max(range.first, after), range.last}, target});
    }
    edges = std::move(kept);
}

}  // namespace

Dfa::Dfa(std::vector<State> states) : states_(std::move(states)) {
    for (State& state : states_) remove_surrogates(state.edges);
    compute_distances(states_);
    for (State& state : states_) {
        std::erase_if(state.edges, [this](const Edge& edge) { return states_[edge.target].distance == dead_state; });
    }
}

Dfa Dfa::from_strings(std::vector<std::string> strings, WorkBudget& budget) {
    std::sort(strings.begin(), strings.end());  // sorted, so only a state's last edge can match the next string
    std::vector<State> states(1);
    for (std::string_view text : strings) {
        budget.spend_units(1 + text.size());
        uint32_t state = 0;
        while (!text.empty()) {
            const auto [code, size, is_valid] = utf8::decode(text);
            text.remove_prefix(size);
            if (states[state].edges.empty() || states[state].edges.back().range.first != code) {
                states[state].edges.push_back({{code, code}, static_cast<uint32_t>(states.size())});
                states.emplace_back();
            }
            state = states[state].edges.back().target;
        }
        states[state].accepting = true;
    }
    return Dfa(std::move(states));
}

Dfa Dfa::from_min_length(size_t length, WorkBudget& budget) {
    budget.spend_units(length);
    std::vector<State> states(length + 1);
    for (size_t i = 0; i <= length; ++i) {
        states[i].edges.push_back({{0, max_code_point}, static_cast<uint32_t>(std::min(i + 1, length))});
    }
    states.back().accepting = true;
    return Dfa(std::move(states));
}

Dfa Dfa::from_union(std::span<const Dfa* const> operands, WorkBudget& budget) {
    // Subset construction over the states of all operands, which are numbered consecutively.
    struct OperandState {
        const State* state;
        uint32_t base_id;
    };
    std::vector<OperandState> operand_states;
    std::vector<uint32_t> starts;
    for (const Dfa* operand : operands) {
        budget.spend_units(operand->states_.size());
        starts.push_back(operand_states.size());
        for (const State& state : operand->states_) operand_states.push_back({&state, starts.back()});
    }
    std::map<std::vector<uint32_t>, uint32_t> state_ids = {{starts, 0}};
    std::vector<const std::vector<uint32_t>*> subsets = {&state_ids.begin()->first};
    std::vector<State> states;
    while (states.size() < subsets.size()) {
        State combined;
        std::vector<Edge> edges;
        for (const uint32_t member : *subsets[states.size()]) {
            const auto [state, base_id] = operand_states[member];
            budget.spend_units(1 + state->edges.size());
            combined.accepting |= state->accepting;
            for (const Edge& edge : state->edges) edges.push_back({edge.range, base_id + edge.target});
        }
        for (auto& [range, targets] : split_edges(edges, budget)) {
            const auto [entry, is_new] = state_ids.try_emplace(std::move(targets), subsets.size());
            if (is_new) subsets.push_back(&entry->first);
            combined.edges.push_back({range, entry->second});
        }
        states.push_back(std::move(combined));
    }
    return Dfa(std::move(states));
}

Dfa Dfa::intersect_with(const Dfa& other, WorkBudget& budget) const {
    using Pair = std::pair<uint32_t, uint32_t>;
    std::vector<Pair> pairs = {{0, 0}};
    std::map<Pair, uint32_t> state_ids = {{pairs[0], 0}};
    std::vector<State> states;
    while (states.size() < pairs.size()) {
        const State& left = states_[pairs[states.size()].first];
        const State& right = other[pairs[states.size()].second];
        budget.spend_units(2 + left.edges.size() + right.edges.size());
        State product{.accepting = left.accepting && right.accepting};
        for (auto a = left.edges.begin(), b = right.edges.begin(); a != left.edges.end() && b != right.edges.end();) {
            const char32_t first = std::max(a->range.first, b->range.first);
            if (const char32_t last = std::min(a->range.last, b->range.last); first <= last) {
                const auto [entry, is_new] = state_ids.emplace(Pair(a->target, b->target), pairs.size());
                if (is_new) pairs.push_back(entry->first);
                product.edges.push_back({{first, last}, entry->second});
            }
            ++(a->range.last < b->range.last ? a : b);
        }
        states.push_back(std::move(product));
    }
    return Dfa(std::move(states));
}

Dfa Dfa::compute_complement(WorkBudget& budget) const {
    const auto sink = static_cast<uint32_t>(states_.size());
    std::vector<State> states = states_;
    states.emplace_back();
    for (State& state : states) {
        budget.spend_units(1 + state.edges.size());
        std::vector<Edge> edges;
        char32_t first_uncovered = 0;
        for (const Edge& edge : state.edges) {
            if (first_uncovered < edge.range.first) edges.push_back({{first_uncovered, edge.range.first - 1}, sink});
            edges.push_back(edge);
            first_uncovered = edge.range.last + 1;
        }
        if (first_uncovered <= max_code_point) edges.push_back({{first_uncovered, max_code_point}, sink});
        state = {std::move(edges), !state.accepting};
    }
    return Dfa(std::move(states));
}

bool Dfa::accepts(std::string_view text) const {
    uint32_t state = 0;
    while (!text.empty() && state != dead_state) {
        const utf8::DecodedCharacter first = utf8::decode(text);
        text.remove_prefix(first.size);
        state = get_next_state(state, first.code_point);
    }
    return state != dead_state && states_[state].accepting;
}

uint32_t Dfa::get_next_state(uint32_t state, char32_t code) const {
    const std::span<const Edge> edges = find_edges_from(states_[state].edges, code);
    return edges.empty() || edges[0].range.first > code ? dead_state : edges[0].target;
}

// Visits states in reverse topological order. A state that can reach a cycle is never visited and keeps `max_count`.
std::vector<uint32_t> Dfa::count_suffixes(uint32_t max_count) const {
    const std::vector<std::vector<uint32_t>> predecessors = compute_predecessors(states_);
    std::vector<uint32_t> counts(states_.size(), max_count);
    std::vector<size_t> uncounted_edges;
    std::vector<uint32_t> ready;
    for (const State& state : states_) {
        if (state.edges.empty()) ready.push_back(uncounted_edges.size());
        uncounted_edges.push_back(state.edges.size());
    }
    while (!ready.empty()) {
        const uint32_t state = ready.back();
        ready.pop_back();
        uint64_t count = states_[state].accepting ? 1 : 0;
        for (const auto& [range, target] : states_[state].edges) {
            count += uint64_t{range.last - range.first + 1} * counts[target];
        }
        counts[state] = std::min<uint64_t>(count, max_count);
        for (const uint32_t predecessor : predecessors[state]) {
            if (--uncounted_edges[predecessor] == 0) ready.push_back(predecessor);
        }
    }
    return counts;
}

std::vector<SubsetEdge> split_edges(std::span<const Dfa::Edge> edges, WorkBudget& budget) {
    // All characters between two adjacent boundaries match the same edges.
    std::vector<char32_t> bounds;
    for (const Dfa::Edge& edge : edges) bounds.insert(bounds.end(), {edge.range.first, edge.range.last + 1});
    std::ranges::sort(bounds);
    bounds.erase(std::unique(bounds.begin(), bounds.end()), bounds.end());

    std::vector<SubsetEdge> disjoint;
    for (size_t i = 0; i + 1 < bounds.size(); ++i) disjoint.push_back({{bounds[i], bounds[i + 1] - 1}});
    for (const auto& [range, target] : edges) {
        for (size_t i = std::ranges::lower_bound(bounds, range.first) - bounds.begin(); bounds[i] <= range.last; ++i) {
            budget.spend_units(1);
            disjoint[i].targets.push_back(target);
        }
    }
    std::erase_if(disjoint, [](const SubsetEdge& edge) { return edge.targets.empty(); });
    return disjoint;
}

}  // namespace runnel::grammar
