#pragma once

namespace runnel::grammar {

/// Selects which spellings of a value a matcher accepts.
struct SyntaxOptions {
    bool python = false;       ///< Also accepts Python literals: single quotes, True, tuples, trailing commas, +1, .5
    bool lenient = false;      ///< See ToolCallOptions::lenient.
    bool xml = false;          ///< The value is inside XML tags, so no string may contain the end tag sequence.
    bool undelimited = false;  ///< The calls have no delimiters, so the first must name a declared tool.

    bool operator==(const SyntaxOptions&) const = default;
};

}  // namespace runnel::grammar
