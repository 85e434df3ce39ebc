#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

/// Character classes of JSON and of Pythonic tool calls, shared by the matcher and the output parsers.
namespace runnel::grammar {

constexpr char32_t max_code_point = 0x10FFFF;
constexpr char32_t first_high_surrogate = 0xD800;
constexpr char32_t first_low_surrogate = 0xDC00;
constexpr char32_t last_surrogate = 0xDFFF;

/// The inclusive range [first, last].
struct CodePointRange {
    char32_t first = 0;
    char32_t last = 0;
};

constexpr bool has_only_surrogates(CodePointRange range) {
    return range.first >= first_high_surrogate && range.last <= last_surrogate;
}

constexpr char32_t join_surrogates(char32_t high, char32_t low) {
    return 0x10000 + ((high - first_high_surrogate) << 10) + (low - first_low_surrogate);
}

constexpr bool is_space(char c) {
    return c == ' ' || c == '\t' || c == '\r' || c == '\n';
}

constexpr bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

constexpr bool is_letter(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

constexpr bool is_ascii(char c) {
    return static_cast<unsigned char>(c) < 0x80;
}

/// Returns whether `c` is valid in any unquoted tool or argument name.
constexpr bool is_name_byte(char c) {
    return is_letter(c) || is_digit(c) || c == '_' || c == '.' || c == '-' || c == '$' || c == '@' || !is_ascii(c);
}

/// A tool name may also contain punctuation that is not part of the call syntax, as in `clock:set` or `fs/read`.
constexpr bool is_tool_name_byte(char c) {
    return is_name_byte(c) || std::string_view(":/\\#+|~%&*!?^").contains(c);
}

/// Maps letters to lower case and the separators '-' and '.' to '_'.
constexpr char fold_name_byte(char c) {
    if (c == '-' || c == '.') return '_';
    return is_letter(c) ? static_cast<char>(c | 0x20) : c;
}

/// Returns whether a declared tool or argument name can appear verbatim, without quotes, in a Pythonic call.
constexpr bool is_valid_unquoted_name(std::string_view name) {
    constexpr size_t max_irregular_name_bytes = 256;  // bounds the parser's backtracking
    if (name.empty()) return false;
    if (std::ranges::all_of(name, is_name_byte)) return true;
    const auto is_control = [](char c) { return static_cast<unsigned char>(c) < ' '; };
    const auto is_delimiter_prefix = [](char a, char b) { return a == '<' && b == '|'; };
    return name.size() <= max_irregular_name_bytes && name.find_first_of(" {])") != 0 &&
           std::ranges::none_of(name, is_control) &&
           std::ranges::adjacent_find(name, is_delimiter_prefix) == name.end();
}

/// In a tool call, a quote closes its string only if the next non-whitespace byte satisfies this predicate.
constexpr bool can_follow_string(char c) {
    return c == ',' || c == ')' || c == ']' || c == '}' || c == ':';
}

/// Returns the value of the digit `c` in `base` (at most 16), or nullopt if `c` is not such a digit.
constexpr std::optional<unsigned> parse_digit(char c, unsigned base) {
    const unsigned value = is_digit(c) ? c - '0' : is_letter(c) ? (c | 0x20) - 'a' + 10 : base;
    return value < base ? std::optional(value) : std::nullopt;
}

/// Returns the character that a backslash followed by `c` denotes, or nullopt if that is not a two-byte escape.
constexpr std::optional<char> decode_short_escape(char c, bool python) {
    const std::string_view letters = python ? R"(\"bfnrt'av)" : R"(\"bfnrt/)";
    const std::string_view decoded = python ? "\\\"\b\f\n\r\t'\a\v" : "\\\"\b\f\n\r\t/";
    const size_t index = letters.find(c);
    return index != std::string_view::npos ? std::optional(decoded[index]) : std::nullopt;
}

/// Returns the number of hexadecimal digits after a backslash and `c`, or 0 if `c` starts no hexadecimal escape.
constexpr int count_hex_escape_digits(char c, bool python) {
    if (c == 'u') return 4;
    if (!python) return 0;
    return c == 'x' ? 2 : c == 'U' ? 8 : 0;
}

}  // namespace runnel::grammar
