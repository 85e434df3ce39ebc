#pragma once

#include <bit>
#include <cstdint>

namespace runnel {

/// The bit pattern of an IEEE 754 binary16 value.
using Half = uint16_t;

constexpr float max_half = 65504;

inline float half_to_float(Half half) {
    const uint32_t sign = static_cast<uint32_t>(half & 0x8000U) << 16;
    const uint32_t magnitude = static_cast<uint32_t>(half & 0x7FFFU) << 13;
    if ((half & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | 0x7F800000U | magnitude);
    if ((half & 0x7C00U) != 0) return std::bit_cast<float>(sign | (magnitude + (112U << 23)));
    return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(half & 0x3FFU) * 0x1p-24F));
}

/// Rounds to nearest, ties to even.
inline Half float_to_half(float value) {
    const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000U;
    const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFU;
    if (bits > 0x7F800000U) return static_cast<Half>(sign | 0x7E00U);
    if (bits >= 0x47800000U) return static_cast<Half>(sign | 0x7C00U);
    if (bits < 0x38800000U) {  // subnormal: adding 0.5 makes the FPU round to binary16 precision
        return static_cast<Half>(sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + 0.5F) & 0x7FFU));
    }
    return static_cast<Half>(sign | ((bits - (112U << 23) + 0xFFFU + ((bits >> 13) & 1U)) >> 13));
}

inline float bfloat_to_float(uint16_t bfloat) {
    return std::bit_cast<float>(static_cast<uint32_t>(bfloat) << 16);
}

/// Rounds to nearest, ties to even.
inline uint16_t float_to_bfloat(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return static_cast<uint16_t>((bits >> 16) | 0x40U);
    return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

}  // namespace runnel
