#pragma once

// Text conversions that std::format does not have.

#include <concepts>
#include <cstdint>
#include <format>
#include <ranges>
#include <span>
#include <string>
#include <string_view>

namespace runnel {

/// Returns the shortest digits that parse back to `value`, in the notation of Python's repr: scientific only if the
/// decimal exponent is below -4 or above 15. An integer has no ".0". std::format's `{}` picks the shorter notation
/// instead, so it writes 100000 as 1e+05.
std::string format_float(float value);
std::string format_float(double value);

/// Returns two lowercase hexadecimal digits per byte.
std::string to_hex(std::span<const uint8_t> bytes);

/// Formats `items` with `separator` between them; floating-point items go through format_float.
template <std::ranges::input_range Range>
std::string join_items(const Range& items, std::string_view separator) {
    std::string text;
    for (std::string_view prefix; const auto& item : items) {
        text += prefix;
        prefix = separator;
        if constexpr (std::floating_point<std::ranges::range_value_t<Range>>) {
            text += format_float(item);
        } else {
            text += std::format("{}", item);
        }
    }
    return text;
}

}  // namespace runnel
