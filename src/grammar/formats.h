#pragma once

#include <optional>
#include <string_view>

namespace runnel::grammar {

/// Returns a regex for the common spellings of `format`: empty if any string is valid, nullopt if `format` is unknown.
std::optional<std::string_view> find_format_pattern(std::string_view format);

}  // namespace runnel::grammar
