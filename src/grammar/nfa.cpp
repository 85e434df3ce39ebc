#include "grammar/nfa.h"

namespace runnel::grammar {

uint32_t Nfa::add_expression(const Expression& expression, uint32_t next, WorkBudget& budget) {
    budget.spend_units(1);
    const std::vector<Expression>& children = expression.children;
    switch (expression.kind) {
        case Expression::Kind::Characters:
            return add_state({State::Kind::Characters, next, 0, &expression.characters}, budget);
        case Expression::Kind::Begin:
            return add_state({State::Kind::Begin, next}, budget);
        case Expression::Kind::End:
            return add_state({State::Kind::End, next}, budget);
        case Expression::Kind::Rule:
            return add_state({State::Kind::Rule, next, expression.id}, budget);
        case Expression::Kind::Token:
            return add_state({State::Kind::Token, next, expression.id}, budget);
        case Expression::Kind::NegatedToken:
            return add_state({State::Kind::NegatedToken, next, expression.id}, budget);
        case Expression::Kind::Sequence:
            for (size_t i = children.size(); i-- > 0;) next = add_expression(children[i], next, budget);
            return next;
        case Expression::Kind::Repeat:
            return add_repeat(expression, next, budget);
        case Expression::Kind::Alternation:
            break;
    }
    uint32_t start = add_expression(children[0], next, budget);
    for (size_t i = 1; i < children.size(); ++i) {
        start = add_state({State::Kind::Split, start, add_expression(children[i], next, budget)}, budget);
    }
    return start;
}

uint32_t Nfa::add_state(State state, WorkBudget& budget) {
    budget.spend_units(1);
    states_.push_back(state);
    return states_.size() - 1;
}

uint32_t Nfa::add_repeat(const Expression& repeat, uint32_t next, WorkBudget& budget) {
    const Expression& body = repeat.children[0];
    uint32_t start = next;
    if (repeat.max == Expression::unbounded) {
        start = add_state({State::Kind::Split, next}, budget);
        const uint32_t body_start = add_expression(body, start, budget);
        states_[start].operand = body_start;
    } else {
        for (uint32_t i = repeat.min; i < repeat.max; ++i) {
            start = add_state({State::Kind::Split, next, add_expression(body, start, budget)}, budget);
        }
    }
    for (uint32_t i = 0; i < repeat.min; ++i) start = add_expression(body, start, budget);
    return start;
}

}  // namespace runnel::grammar
