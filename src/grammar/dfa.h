#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/lexical.h"

namespace runnel::grammar {

class WorkBudget;

/// A DFA over code points. State 0 is the start. An accepting state is reachable through every edge.
class Dfa {
public:
    static constexpr uint32_t dead_state = UINT32_MAX;

    struct Edge {
        CodePointRange range;
        uint32_t target = 0;
    };

    struct State {
        std::vector<Edge> edges;  ///< sorted and disjoint
        bool accepting = false;
        uint32_t distance = dead_state;  ///< characters to the nearest accepting state, or `dead_state` if none
    };

    /// Computes State::distance, and removes surrogates and the edges that cannot lead to an accepting state.
    explicit Dfa(std::vector<State> states);

    /// Accepts exactly `strings`, which are UTF-8.
    static Dfa from_strings(std::vector<std::string> strings, WorkBudget& budget);

    /// Accepts every string of at least `length` characters.
    static Dfa from_min_length(size_t length, WorkBudget& budget);

    static Dfa from_union(std::span<const Dfa* const> operands, WorkBudget& budget);

    Dfa intersect_with(const Dfa& other, WorkBudget& budget) const;
    Dfa compute_complement(WorkBudget& budget) const;

    bool accepts(std::string_view text) const;

    /// Returns the successor of `state` on `code`, or `dead_state`.
    uint32_t get_next_state(uint32_t state, char32_t code) const;

    /// Returns the number of strings accepted from each state, saturating at `max_count`.
    std::vector<uint32_t> count_suffixes(uint32_t max_count) const;

    const State& operator[](uint32_t state) const { return states_[state]; }
    bool empty() const { return states_[0].distance == dead_state; }

private:
    std::vector<State> states_;
};

/// Returns `edges`, which are sorted and disjoint, without those whose range ends before `code`.
inline std::span<const Dfa::Edge> find_edges_from(std::span<const Dfa::Edge> edges, char32_t code) {
    const auto is_before = [code](const Dfa::Edge& edge) { return edge.range.last < code; };
    return {std::ranges::partition_point(edges, is_before), edges.end()};
}

/// A range of characters that all lead to the same set of states.
struct SubsetEdge {
    CodePointRange range;
    std::vector<uint32_t> targets;
};

/// Splits overlapping `edges` into sorted, disjoint ranges: the transition step of the subset construction.
std::vector<SubsetEdge> split_edges(std::span<const Dfa::Edge> edges, WorkBudget& budget);

}  // namespace runnel::grammar
