#include "formats/fitted_block.h"

#include <algorithm>
#include <cassert>

namespace runnel {
namespace {

template <typename Block>
void pack_small_block(const FittedBlock& fitted, Block& block) {
    constexpr Half sign_bit = 0x8000;
    if constexpr (layout::has_minimum<Block>) block.minimum = fitted.offset ^ sign_bit;
    pack_nibbles(fitted.codes.data(), block);
}

void pack_q8_0(const FittedBlock& fitted, layout::Q80& block) {
    for (int i = 0; i < 32; ++i)
        block.code[i] = static_cast<int8_t>(fitted.codes[i] + get_code_range(BlockType::Q8_0).min_code);
}

/// Packs a Q4_K or Q5_K block.
template <typename Block>
void pack_with_offsets(const FittedBlock& fitted, Block& block) {
    block.offset = fitted.offset;
    for (int g = 0; g < 4; ++g) {
        const uint8_t upper_scale = fitted.group_scales[g + 4];
        const uint8_t upper_offset = fitted.group_offsets[g + 4];
        block.scales[g] = fitted.group_scales[g] | (upper_scale >> 4) << 6;
        block.scales[g + 4] = fitted.group_offsets[g] | (upper_offset >> 4) << 6;
        block.scales[g + 8] = (upper_scale & 15) | (upper_offset & 15) << 4;
    }
#pragma GCC unroll 8
    for (int g = 0; g < 8; ++g) {
        for (int i = 0; i < 32; ++i) {
            const uint8_t code = fitted.codes[32 * g + i];
            block.low[32 * (g / 2) + i] |= (code & 15) << 4 * (g % 2);
            if constexpr (layout::has_high_bits<Block>) block.high[i] |= (code >> 4) << g;
        }
    }
}

void pack_q6_k(const FittedBlock& fitted, layout::Q6K& block) {
    std::ranges::copy(fitted.group_scales, block.scales);
#pragma GCC unroll 8
    for (int g = 0; g < 8; ++g) {
        for (int i = 0; i < 32; ++i) {
            const uint8_t code = fitted.codes[32 * g + i];
            block.low[64 * (g / 4) + 32 * (g % 2) + i] |= (code & 15) << 4 * (g / 2 % 2);
            block.high[32 * (g / 4) + i] |= (code >> 4) << 2 * (g % 4);
        }
    }
}

template <typename Block, void (*pack)(const FittedBlock&, Block&)>
void pack_typed_block(const FittedBlock& fitted, std::byte* out) {
    Block block{};
    block.scale = fitted.scale;
    pack(fitted, block);
    std::memcpy(out, &block, sizeof block);
}

}  // namespace

void pack_block(BlockType type, const FittedBlock& block, std::byte* out) {
    using namespace layout;
    switch (type) {
        case BlockType::Q4_0:
            return pack_typed_block<Q40, pack_small_block>(block, out);
        case BlockType::Q5_0:
            return pack_typed_block<Q50, pack_small_block>(block, out);
        case BlockType::Q5_1:
            return pack_typed_block<Q51, pack_small_block>(block, out);
        case BlockType::Q8_0:
            return pack_typed_block<Q80, pack_q8_0>(block, out);
        case BlockType::Q4_K:
            return pack_typed_block<Q4K, pack_with_offsets>(block, out);
        case BlockType::Q5_K:
            return pack_typed_block<Q5K, pack_with_offsets>(block, out);
        default:
            assert(type == BlockType::Q6_K);
            return pack_typed_block<Q6K, pack_q6_k>(block, out);
    }
}

}  // namespace runnel
