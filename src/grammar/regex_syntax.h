#pragma once

#include <string_view>
#include <vector>

#include "grammar/expression.h"

namespace runnel::grammar {

/// A string matches if it contains a match of `body` and of every positive lookahead, and of no negative lookahead.
struct ParsedRegex {
    Expression body;
    std::vector<Expression> positive_lookaheads;
    std::vector<Expression> negative_lookaheads;
};

/// Parses the regular subset of ECMAScript syntax, plus lookaheads directly after a leading `^`, or throws Error.
ParsedRegex parse_regex(std::string_view pattern);

}  // namespace runnel::grammar
