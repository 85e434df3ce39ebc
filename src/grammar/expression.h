#pragma once

#include <cstdint>
#include <vector>

#include "grammar/lexical.h"

namespace runnel::grammar {

using CodePointSet = std::vector<CodePointRange>;

/// Both functions return sorted, disjoint ranges.
CodePointSet merge_ranges(CodePointSet ranges);
CodePointSet invert_ranges(CodePointSet ranges);

/// A syntax tree node of a regular expression or of a GBNF rule body.
struct Expression {
    enum class Kind : uint8_t { Characters, Sequence, Alternation, Repeat, Begin, End, Rule, Token, NegatedToken };
    static constexpr uint32_t unbounded = UINT32_MAX;
    static constexpr uint32_t max_count = 100000;  ///< the largest repetition count
    static constexpr int max_depth = 64;           ///< bounds the recursion depth of tree traversals

    Kind kind = Kind::Sequence;
    CodePointSet characters;  ///< sorted and disjoint
    std::vector<Expression> children;
    uint32_t min = 0;  ///< Repeat: bounds of the repetition count
    uint32_t max = 0;
    uint32_t id = 0;  ///< Rule, Token and NegatedToken: the rule or token id
};

}  // namespace runnel::grammar
