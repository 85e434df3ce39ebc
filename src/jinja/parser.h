#pragma once

#include <string_view>

#include "jinja/ast.h"

namespace runnel::jinja {

/// Parses `source`. Updates `line` as it advances, so that the caller can locate an Error.
Block parse_template(std::string_view source, int& line);

}  // namespace runnel::jinja
