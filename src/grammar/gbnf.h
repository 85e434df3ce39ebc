#pragma once

#include <string_view>
#include <vector>

#include "grammar/gbnf_syntax.h"
#include "grammar/nfa.h"

namespace runnel::grammar {

/// A compiled, immutable context-free grammar in llama.cpp's GBNF notation. GbnfAutomaton matches text against it.
class Gbnf {
public:
    /// Throws Error, prefixed with `field_name`, if `text` is malformed, left-recursive, too large or too ambiguous.
    Gbnf(std::string_view text, const Tokenizer& tokenizer, std::string_view field_name);
    Gbnf(const Gbnf&) = delete;
    Gbnf& operator=(const Gbnf&) = delete;

    static constexpr uint32_t root_rule = 0;

    /// Returns the NFA that holds all rule bodies. Every rule ends at Nfa::match_state.
    const Nfa& get_nfa() const { return nfa_; }
    uint32_t get_start_state(uint32_t rule) const { return start_states_[rule]; }
    bool is_nullable(uint32_t rule) const { return is_nullable_[rule]; }

    /// Returns the work units spent on compilation, like Grammar::get_cost.
    size_t get_cost() const { return cost_; }

private:
    /// Finds the rules that derive the empty string. Throws Error on left recursion.
    void find_nullable_rules(std::string_view text);

    std::vector<GbnfRule> rules_;
    Nfa nfa_;
    std::vector<uint32_t> start_states_;
    std::vector<bool> is_nullable_;
    size_t cost_ = 0;
};

}  // namespace runnel::grammar
