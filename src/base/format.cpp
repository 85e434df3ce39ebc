#include "base/format.h"

#include <array>
#include <charconv>
#include <cmath>
#include <iterator>

namespace runnel {
namespace {

constexpr int min_fixed_exponent = -4;
constexpr int max_fixed_exponent = 15;

// Moves the decimal point in scientific output, since std::chars_format::fixed writes all digits of a large value.
std::string format_shortest(std::floating_point auto value) {
    std::array<char, 32> buffer{};
    char* const begin = buffer.data();
    const char* const end = std::to_chars(begin, begin + buffer.size(), value, std::chars_format::scientific).ptr;
    const std::string_view scientific(begin, end);
    if (!std::isfinite(value)) return std::string(scientific);

    const size_t exponent_index = scientific.find('e');
    int exponent = 0;
    std::from_chars(&buffer[exponent_index + 2], end, exponent);
    if (scientific[exponent_index + 1] == '-') exponent = -exponent;
    if (exponent < min_fixed_exponent || exponent > max_fixed_exponent) return std::string(scientific);

    std::string text(scientific.substr(0, exponent_index));
    std::erase(text, '.');
    const size_t sign_size = std::signbit(value) ? 1 : 0;
    if (exponent < 0) text.insert(sign_size, -exponent, '0');
    const size_t point_index = sign_size + 1 + (exponent < 0 ? 0 : exponent);
    if (point_index < text.size()) {
        text.insert(point_index, 1, '.');
    } else {
        text.resize(point_index, '0');
    }
    return text;
}

}  // namespace

std::string format_float(float value) {
    return format_shortest(value);
}

std::string format_float(double value) {
    return format_shortest(value);
}

std::string to_hex(std::span<const uint8_t> bytes) {
    std::string text;
    for (const uint8_t byte : bytes) std::format_to(std::back_inserter(text), "{:02x}", byte);
    return text;
}

}  // namespace runnel
