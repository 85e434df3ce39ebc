#pragma once

#include "jinja/value.h"

namespace runnel::jinja {

/// Implements Python's `pattern % values`.
Text format_percent(const Text& pattern, const Value& values);

/// Implements Python's `pattern.format(...)`.
Text format_braces(const Text& pattern, const Arguments& arguments);

}  // namespace runnel::jinja
