#include "grammar/regex.h"

#include <algorithm>
#include <map>
#include <utility>

#include "grammar/nfa.h"
#include "grammar/regex_syntax.h"
#include "grammar/work_budget.h"

namespace runnel::grammar {
namespace {

/// Converts a regular expression to a DFA by subset construction.
class RegexCompiler {
public:
    explicit RegexCompiler(WorkBudget& budget) : budget_(budget) {}

    Dfa compile(const Expression& regex) {
        using Kind = Expression::Kind;
        const Expression any_character{Kind::Characters, {{0, max_code_point}}};
        // The search is unanchored: a match may start and end at any position.
        const Expression prefix{.kind = Kind::Repeat, .children = {any_character}, .max = Expression::unbounded};
        const uint32_t regex_start = nfa_.add_expression(regex, Nfa::match_state, budget_);
        const uint32_t start = nfa_.add_expression(prefix, regex_start, budget_);
        last_visit_.resize(2 * nfa_.size());

        intern_subset(compute_closure({start}, true));
        std::vector<Dfa::State> states;
        while (states.size() < subsets_.size()) {
            const Subset& subset = *subsets_[states.size()];
            const Dfa::Edge self_loop{any_character.characters[0], static_cast<uint32_t>(states.size())};
            states.push_back({subset.has_matched ? std::vector{self_loop} : compute_edges(subset), subset.accepting});
        }
        return Dfa(std::move(states));
    }

private:
    using NfaState = Nfa::State;

    struct Subset {
        std::vector<uint32_t> nfa_states;  ///< the states that consume a character
        bool accepting = false;            ///< matches if the input ends here
        bool has_matched = false;          ///< a match has already ended

        auto operator<=>(const Subset&) const = default;
    };

    Subset compute_closure(const std::vector<uint32_t>& seeds, bool at_start) {
        ++visit_id_;
        Subset subset;
        std::vector<std::pair<uint32_t, bool>> pending;  // (NFA state, whether the path passed a `$`)
        pending.reserve(seeds.size());
        for (const uint32_t index : seeds) pending.emplace_back(index, false);
        while (!pending.empty()) {
            const auto [index, passed_end_anchor] = pending.back();
            pending.pop_back();
            if (std::exchange(last_visit_[2 * index + (passed_end_anchor ? 1 : 0)], visit_id_) == visit_id_) continue;
            budget_.spend_units(1);
            const NfaState& state = nfa_[index];
            if (state.kind == NfaState::Kind::Characters) {
                if (!passed_end_anchor) subset.nfa_states.push_back(index);
            } else if (state.kind == NfaState::Kind::Match) {
                if (!passed_end_anchor) return {{}, true, true};
                subset.accepting = true;
            } else if (state.kind != NfaState::Kind::Begin || at_start) {
                pending.emplace_back(state.next, passed_end_anchor || state.kind == NfaState::Kind::End);
                if (state.kind == NfaState::Kind::Split) pending.emplace_back(state.operand, passed_end_anchor);
            }
        }
        std::sort(subset.nfa_states.begin(), subset.nfa_states.end());
        return subset;
    }

    uint32_t intern_subset(Subset subset) {
        const auto [entry, is_new] = subset_ids_.try_emplace(std::move(subset), subsets_.size());
        if (is_new) subsets_.push_back(&entry->first);
        return entry->second;
    }

    std::vector<Dfa::Edge> compute_edges(const Subset& subset) {
        std::vector<Dfa::Edge> overlapping;
        for (const uint32_t index : subset.nfa_states) {
            budget_.spend_units(nfa_[index].characters->size());
            for (const CodePointRange range : *nfa_[index].characters) overlapping.push_back({range, nfa_[index].next});
        }
        std::vector<Dfa::Edge> disjoint;
        for (const auto& [range, targets] : split_edges(overlapping, budget_)) {
            disjoint.push_back({range, intern_subset(compute_closure(targets, false))});
        }
        return disjoint;
    }

    WorkBudget& budget_;
    Nfa nfa_;
    std::vector<uint32_t> last_visit_;  ///< the last `visit_id_` of each NFA state, before and after a `$`
    uint32_t visit_id_ = 0;
    std::map<Subset, uint32_t> subset_ids_;
    std::vector<const Subset*> subsets_;
};

}  // namespace

Dfa compile_regex(std::string_view pattern, WorkBudget& budget) {
    budget.spend_units(pattern.size());
    const ParsedRegex regex = parse_regex(pattern);
    const auto compile = [&budget](const Expression& node) { return RegexCompiler(budget).compile(node); };
    Dfa dfa = compile(regex.body);
    for (const Expression& node : regex.positive_lookaheads) dfa = dfa.intersect_with(compile(node), budget);
    for (const Expression& node : regex.negative_lookaheads) {
        dfa = dfa.intersect_with(compile(node).compute_complement(budget), budget);
    }
    return dfa;
}

}  // namespace runnel::grammar
