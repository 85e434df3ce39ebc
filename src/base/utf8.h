#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace runnel::utf8 {

constexpr char32_t replacement_character = 0xFFFD;

struct DecodedCharacter {
    char32_t code_point;  ///< replacement_character if the input is invalid
    size_t size;          ///< bytes consumed, at least 1; for invalid input, the longest prefix of a valid sequence
    bool is_valid;
};

constexpr bool is_continuation(char byte) {
    return (byte & 0xC0) == 0x80;
}

/// Decodes the first character of `text`, which must not be empty.
DecodedCharacter decode(std::string_view text);

void append(std::string& text, char32_t code_point);

bool is_valid(std::string_view text);

/// Returns the size of `text` without a trailing incomplete sequence that more bytes could still complete.
size_t get_complete_size(std::string_view text);

/// Returns the first `max_character_count` code points of `text`. The precision of std::format counts columns instead,
/// so it does not limit a run of combining marks.
std::string_view truncate(std::string_view text, size_t max_character_count);

/// Replaces each invalid sequence with U+FFFD, like Python's errors="replace".
std::string sanitize(std::string_view text);

}  // namespace runnel::utf8
