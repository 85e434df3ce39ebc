#pragma once

#include <array>
#include <cstring>

#include "formats/block_layouts.h"
#include "formats/block_types.h"

namespace runnel {

/// The group size and inclusive code range of a quantized type that Runnel can write.
struct CodeRange {
    int group_size;  ///< number of values that share a scale and offset
    int min_code;
    int max_code;
};

constexpr CodeRange get_code_range(BlockType type) {
    switch (type) {
        case BlockType::Q4_0:
            return {32, -8, 7};
        case BlockType::Q5_0:
            return {32, -16, 15};
        case BlockType::Q8_0:
            return {32, -127, 127};
        case BlockType::Q6_K:
            return {16, -32, 31};
        case BlockType::Q5_1:
        case BlockType::Q5_K:
            return {32, 0, 31};
        default:
            return {32, 0, 15};
    }
}

/// A quantized block before bit packing. A value in group g is get_scale(g) * code - get_offset(g).
struct FittedBlock {
    Half scale = 0;
    Half offset = 0;
    std::array<int8_t, 16> group_scales{1};  ///< a 32-value block uses only the first element
    std::array<int8_t, 16> group_offsets{1};
    std::array<uint8_t, 256> codes;  ///< stored as code - CodeRange::min_code

    float get_scale(int group) const { return half_to_float(scale) * static_cast<float>(group_scales[group]); }
    float get_offset(int group) const { return half_to_float(offset) * static_cast<float>(group_offsets[group]); }
};

void pack_block(BlockType type, const FittedBlock& block, std::byte* out);

/// Packs the 32 `codes` of a Q4_0, Q4_1, Q5_0 or Q5_1 block.
template <typename Block>
void pack_nibbles(const uint8_t* codes, Block& block) {
    for (int i = 0; i < 16; ++i) block.low[i] = (codes[i] & 15) | (codes[i + 16] & 15) << 4;
    if constexpr (layout::has_high_bits<Block>) {
        uint32_t high_bits = 0;
#pragma GCC unroll 32
        for (int i = 0; i < 32; ++i) high_bits |= static_cast<uint32_t>(codes[i] >> 4) << i;
        std::memcpy(block.high, &high_bits, sizeof high_bits);
    }
}

}  // namespace runnel
