#pragma once

#include <optional>

#include "jinja/value.h"

namespace runnel::jinja {

/// Implements Python's `str`. Returns an empty Text for an undefined value.
Text to_text(const Value& value);

/// Implements Python's `repr`.
Text to_repr(const Value& value);

/// The arguments of Python's `json.dumps`, with the defaults of the `tojson` filter of transformers.
struct JsonOptions {
    bool ensure_ascii = false;
    bool sort_keys = false;
    std::optional<Text> indent;
    Text item_separator = ", ";
    Text key_separator = ": ";
};

Text to_json(const Value& value, const JsonOptions& options = {});

/// Converts `items` with to_text and joins them with `separator`.
Text join(const Items& items, const Text& separator);

}  // namespace runnel::jinja
