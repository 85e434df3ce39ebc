#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "jinja/value.h"

// Python's string operations. Lengths and indices count code points. Each result byte keeps the Trust of its source.
namespace runnel::jinja {

bool is_space(char32_t code_point);
bool is_letter(char32_t code_point);
bool is_digit(char32_t code_point);
bool is_lower(char32_t code_point);
bool is_upper(char32_t code_point);
bool is_printable(char32_t code_point);

size_t count_characters(std::string_view text);

/// Returns the byte offset of character `index`, or text.size() if `index` is out of range.
size_t find_byte_offset(std::string_view text, size_t index);

Items split_characters(const Text& text);

/// Calls `transform` for each character. If it returns true, its string argument replaces the character.
Text transform_characters(const Text& text, const std::function<bool(char32_t, std::string&)>& transform);

enum class Side : char { left, right, both };

/// Strips the characters in the string `characters` from `side`, or whitespace if `characters` is none.
Text strip(const Text& text, Side side = Side::both, const Value& characters = nullptr);

/// Splits at most `max_splits` times (negative: no limit) from `side`. A `separator` of none means whitespace.
Items split(const Text& text, const Value& separator, int64_t max_splits, Side side);
Items split_lines(const Text& text, bool keep_ends);

size_t find_last(std::string_view text, std::string_view needle);

/// A negative `max_count` replaces all occurrences.
Text replace(const Text& text, const Text& needle, const Text& replacement, int64_t max_count = -1);
Text repeat(const Text& text, int64_t count);

/// Pads `text` with `fill` on `side` to `width` characters.
Text pad(const Text& text, int64_t width, Side side, const Text& fill = " ");

Text to_upper(const Text& text);
Text to_lower(const Text& text);
Text capitalize(const Text& text);

/// Uppercases the first character and each one after a word separator, and lowercases the rest.
Text to_title(const Text& text, bool (*is_word_separator)(char32_t));

Text escape_html(const Text& text);

}  // namespace runnel::jinja
