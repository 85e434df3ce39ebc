#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/grammar.h"

/// An alias of a tool differs from its name, and from no other declared name, only in case and in '-', '_' and '.'.
namespace runnel::grammar {

std::string fold_tool_name(std::string_view name);

/// Returns the tool that has this name or alias, or null.
const ToolSchema* resolve_tool(std::span<const ToolSchema> tools, std::string_view name);

/// Returns the folded names that belong to exactly one declared name, sorted.
std::vector<std::string> find_unique_folded_names(std::span<const ToolSchema> tools);

/// Returns a DFA that accepts `name` and its aliases.
Dfa build_alias_dfa(std::string_view name, WorkBudget& budget);

}  // namespace runnel::grammar
