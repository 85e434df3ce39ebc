#pragma once

#include <string_view>

#include "grammar/dfa.h"

namespace runnel::grammar {

/// Returns a DFA that accepts the strings containing a match of `pattern`, like JSON Schema's `pattern` keyword. Throws
/// Error if the pattern is malformed, unsupported or too complex.
Dfa compile_regex(std::string_view pattern, WorkBudget& budget);

}  // namespace runnel::grammar
