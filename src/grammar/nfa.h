#pragma once

#include <cstdint>
#include <vector>

#include "grammar/expression.h"
#include "grammar/work_budget.h"

namespace runnel::grammar {

/// A nondeterministic finite automaton built from expressions by Thompson's construction.
class Nfa {
public:
    struct State {
        enum class Kind : uint8_t { Match, Characters, Split, Begin, End, Rule, Token, NegatedToken };
        Kind kind = Kind::Match;
        uint32_t next = 0;
        uint32_t operand = 0;                      ///< Split: the second successor; otherwise a rule or token id
        const CodePointSet* characters = nullptr;  ///< owned by the Expression
    };

    static constexpr uint32_t match_state = 0;  ///< the accepting state

    /// Adds `expression`, which must outlive the NFA, with `next` as its successor. Returns its start state.
    uint32_t add_expression(const Expression& expression, uint32_t next, WorkBudget& budget);

    const State& operator[](uint32_t state) const { return states_[state]; }
    size_t size() const { return states_.size(); }

private:
    uint32_t add_state(State state, WorkBudget& budget);
    uint32_t add_repeat(const Expression& repeat, uint32_t next, WorkBudget& budget);

    std::vector<State> states_ = {State()};
};

}  // namespace runnel::grammar
