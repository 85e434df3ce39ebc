#pragma once

// Unicode classification and time formatting, independent of any locale that an embedding program has set.

#include <ctime>
#include <span>
#include <string>
#include <string_view>

namespace runnel::os {

enum class CharacterClass { Letter, Lower, Upper, Printable };
bool has_character_class(char32_t code, CharacterClass character_class);
char32_t to_upper_case(char32_t code);
char32_t to_lower_case(char32_t code);

/// Calls strftime with the C locale.
size_t format_local_time(std::span<char> out, const std::string& pattern, std::time_t time);

/// Equivalent to text.find(needle), but linear in the sum of the sizes. `needle` must not be empty.
size_t find_bytes(std::string_view text, std::string_view needle);

}  // namespace runnel::os
