#pragma once

#include <format>
#include <random>
#include <string>
#include <string_view>

namespace runnel {

/// Returns `prefix` followed by 96 random bits in hexadecimal.
inline std::string make_random_id(std::string_view prefix) {
    std::random_device random;
    return std::format("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

}  // namespace runnel
