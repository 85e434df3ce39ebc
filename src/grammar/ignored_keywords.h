#pragma once

#include <set>
#include <string_view>

namespace runnel::grammar {

/// Schema keywords that are not enforced. They are string literals, never request text, so they are safe to log.
using IgnoredKeywords = std::set<std::string_view>;

/// The IgnoredKeywords entry for a schema that is ignored entirely.
constexpr std::string_view all_keywords = "*";

}  // namespace runnel::grammar
