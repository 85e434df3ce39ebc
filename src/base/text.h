#pragma once

#include <string>
#include <string_view>

namespace runnel {

/// Converts ASCII letters to lowercase and leaves other bytes unchanged.
inline std::string to_lower(std::string_view text) {
    std::string lower(text);
    for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    return lower;
}

constexpr std::string_view trimmed_whitespace = " \t\r\n";

inline std::string_view trim_end(std::string_view text) {
    return text.substr(0, text.find_last_not_of(trimmed_whitespace) + 1);
}

inline std::string_view trim(std::string_view text) {
    const size_t first = text.find_first_not_of(trimmed_whitespace);
    return first == std::string_view::npos ? "" : trim_end(text.substr(first));
}

}  // namespace runnel
