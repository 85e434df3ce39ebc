#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "grammar/expression.h"
#include "grammar/work_budget.h"
#include "tokenizer/tokenizer.h"

namespace runnel::grammar {

struct GbnfRule {
    std::string name;
    size_t offset = 0;  ///< byte offset of the definition
    Expression body;
};

/// Returns the rules indexed by id, with `root` first. Throws Error, with the line and column, if `text` is malformed.
std::vector<GbnfRule> parse_gbnf(std::string_view text, const Tokenizer& tokenizer, WorkBudget& budget);

/// Formats the byte `offset` as "line 2, column 7". Columns count code points.
std::string format_source_location(std::string_view text, size_t offset);

}  // namespace runnel::grammar
