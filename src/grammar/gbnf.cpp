#include "grammar/gbnf.h"

#include <queue>
#include <set>
#include <tuple>

#include "base/utf8.h"
#include "grammar/gbnf_automaton.h"

namespace runnel::grammar {
namespace {

constexpr size_t max_gbnf_work_units = 2'000'000;

/// Throws Error if a short input has too many parses. Searches best-first, extending the input whose state cost the
/// most work. Mild ambiguity, as in `sum ::= term ("+" sum)*`, is common and harmless at typical output lengths.
void check_ambiguity(const Gbnf& gbnf) {
    constexpr int max_probed_states = 2000;
    constexpr int max_probed_length = 128;
    constexpr size_t max_probing_work = 1'000'000;
    // Ambiguity that does not grow with the input costs at most the square of the grammar size.
    const size_t max_work_per_state = 6000 + gbnf.get_nfa().size() * gbnf.get_nfa().size();

    const MemoryScope memory_scope;
    GbnfAutomaton automaton(gbnf);
    automaton.get_budget() = StepBudget(SIZE_MAX);
    std::priority_queue<std::tuple<size_t, int, uint32_t>> frontier;  // (predecessor's work, input length, state)
    std::set<uint32_t> seen;
    frontier.emplace(0, 0, GbnfPosition().state);
    size_t total_work = 0;
    for (int i = 0; i < max_probed_states && total_work < max_probing_work && !frontier.empty(); ++i) {
        const auto [predecessor_work, length, state] = frontier.top();
        frontier.pop();
        const size_t work = automaton.check_work(state, max_work_per_state);
        total_work += work;
        for (const uint32_t next : automaton.list_successors(state)) {
            if (length < max_probed_length && seen.insert(next).second) frontier.emplace(work, length + 1, next);
        }
    }
}

}  // namespace

Gbnf::Gbnf(std::string_view text, const Tokenizer& tokenizer, std::string_view field_name) try {
    WorkBudget budget(max_gbnf_work_units);
    rules_ = parse_gbnf(text, tokenizer, budget);
    for (const auto& rule : rules_) start_states_.push_back(nfa_.add_expression(rule.body, Nfa::match_state, budget));
    cost_ = budget.get_spent_units();
    find_nullable_rules(text);
    check_ambiguity(*this);
} catch (const Error& error) {
    throw_error("{}: {}", field_name, error.what());
}

// Depth-first search with an explicit stack, because a chain of rules can be as long as the request.
void Gbnf::find_nullable_rules(std::string_view text) {
    enum class VisitStatus : uint8_t { Unvisited, InProgress, Done };
    struct Frame {
        uint32_t rule;
        std::vector<uint32_t> pending_states;
    };
    std::vector<VisitStatus> status(rules_.size());
    std::vector<bool> is_visited(nfa_.size());
    std::vector<Frame> stack;
    const auto enter_rule = [&](uint32_t rule) {
        if (status[rule] == VisitStatus::InProgress) {
            throw_error(R"({}: the rule "{}" can begin with itself, and left recursion is not supported)",
                        format_source_location(text, rules_[rule].offset), utf8::truncate(rules_[rule].name, 60));
        }
        status[rule] = VisitStatus::InProgress;
        stack.push_back({rule, {start_states_[rule]}});
    };
    is_nullable_.resize(rules_.size());
    for (uint32_t rule = 0; rule < rules_.size(); ++rule) {
        if (status[rule] == VisitStatus::Unvisited) enter_rule(rule);
        while (!stack.empty()) {
            auto& [current, pending] = stack.back();
            if (pending.empty()) {
                status[current] = VisitStatus::Done;
                stack.pop_back();
                continue;
            }
            const uint32_t index = pending.back();
            const Nfa::State& state = nfa_[index];
            if (state.kind == Nfa::State::Kind::Rule && status[state.operand] != VisitStatus::Done) {
                enter_rule(state.operand);
                continue;
            }
            pending.pop_back();
            if (index == Nfa::match_state) is_nullable_[current] = true;
            if (is_visited[index]) continue;
            is_visited[index] = true;
            if (state.kind == Nfa::State::Kind::Split) pending.insert(pending.end(), {state.next, state.operand});
            if (state.kind == Nfa::State::Kind::Rule && is_nullable_[state.operand]) pending.push_back(state.next);
        }
    }
}

}  // namespace runnel::grammar
