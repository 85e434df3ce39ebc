#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "grammar/lexical.h"

namespace runnel::grammar {

/// Indexed by the size of a UTF-8 sequence. A smaller code point would be an overlong encoding.
constexpr std::array<char32_t, 5> min_code_point_by_size = {0, 0, 0x80, 0x800, 0x10000};

/// The state of an incremental UTF-8 decoder. It is empty at a character boundary.
struct PartialCharacter {
    char32_t bits = 0;
    uint8_t remaining_bytes = 0;
    uint8_t total_bytes = 0;

    bool empty() const { return remaining_bytes == 0; }
    bool operator==(const PartialCharacter&) const = default;

    /// Returns the code points that the character can become with `byte`, or nullopt if the UTF-8 is invalid.
    std::optional<CodePointRange> push_byte(char byte) {
        const auto code = static_cast<unsigned char>(byte);
        const int leading_ones = std::countl_one(code);
        if ((leading_ones == 1) != (remaining_bytes > 0) || leading_ones > 4) return std::nullopt;
        if (leading_ones > 1) remaining_bytes = total_bytes = leading_ones;
        if (leading_ones > 0) --remaining_bytes;
        bits = bits << 6 | (code & (0x7FU >> leading_ones));

        const int missing_bits = 6 * remaining_bytes;
        const char32_t first = std::max<char32_t>(bits << missing_bits, min_code_point_by_size[total_bytes]);
        char32_t last = ((bits + 1) << missing_bits) - 1;
        if (last >= first_high_surrogate && last <= last_surrogate) last = first_high_surrogate - 1;
        if (empty()) *this = {};
        return first <= std::min(last, max_code_point) ? std::optional<CodePointRange>({first, last}) : std::nullopt;
    }
};

}  // namespace runnel::grammar
