#pragma once

#include <string_view>

#include "base/json.h"
#include "jinja/value.h"

// These conversions mark every string, including object keys, as untrusted.
namespace runnel::jinja {

Value from_json(const Json& json);

/// Preserves the digits of integers of any length, as Python does. `source` names `text` in error messages.
Value from_json_text(std::string_view text, std::string_view source);

}  // namespace runnel::jinja
