#pragma once

#include <cstdint>
#include <optional>

#include "formats/block_types.h"

namespace runnel {

/// Lookup table for types with non-uniform codes: index i represents unit * codes[i].
struct Codebook {
    int8_t codes[16];
    float unit = 1;  ///< a power of two; stored separately because a small F16 scale times unit would lose bits
};

/// Returns nullopt for types with uniform codes. An IQ1 to IQ3 index is a grid level with a sign bit above it.
constexpr std::optional<Codebook> find_codebook(BlockType type) {
    using enum BlockType;
    switch (type) {
        case IQ1_S:
        case IQ1_M:  // -1, 0 and 1, plus or minus a delta of 1/8
            return Codebook{{-7, 1, 9, 0, -9, -1, 7, 0}, 0.125F};
        case IQ2_XXS:
        case IQ2_XS:
        case IQ2_S:
            return Codebook{{8, 25, 43, 0, -8, -25, -43, 0}, 0.125F};
        case IQ3_XXS:
            return Codebook{{2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}, 0.5F};
        case IQ3_S:
            return Codebook{{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}};
        case IQ4_NL:
        case IQ4_XS:
            return Codebook{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
        case MXFP4:
        case NVFP4:  // twice the values of a 4-bit float
            return Codebook{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
        default:
            return std::nullopt;
    }
}

}  // namespace runnel
