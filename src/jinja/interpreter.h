#pragma once

#include <ctime>

#include "jinja/ast.h"

namespace runnel::jinja {

/// Renders a parsed template. Updates `line` as it runs, so that the caller can locate an Error.
Text interpret(const Block& program, const Entries& variables, std::time_t now, int& line);

}  // namespace runnel::jinja
