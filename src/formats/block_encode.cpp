#include <algorithm>
#include <array>
#include <bit>
#include <cassert>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/half.h"
#include "formats/block_layouts.h"
#include "formats/block_search.h"
#include "formats/block_types.h"

// The 32-value types reproduce llama.cpp's reference rounding exactly, so that the output files are bit-identical.

namespace runnel {
namespace {

/// Returns 1 / scale, or 0 if `scale` is so small that it is stored as 0.
float invert_scale(float scale) {
    return std::abs(scale) > 1e-37F ? 1 / scale : 0;
}

/// Clamps `value` to [low, high] and truncates it to an integer. Returns `low` for NaN.
int clamp_and_truncate(float value, float low, float high) {
    const float above_low = value > low ? value : low;
    return static_cast<int>(above_low < high ? above_low : high);
}

int32_t to_abs_bits(float value) {
    return std::bit_cast<int32_t>(value) & 0x7FFFFFFF;
}

/// Compares bit patterns, which sort like the absolute values: an integer maximum vectorizes, but a float one may not.
int32_t find_max_abs_bits(const float* values, size_t count = 32) {
    int32_t max_bits = 0;
#pragma GCC unroll 1
    for (size_t i = 0; i < count; ++i) max_bits = std::max(max_bits, to_abs_bits(values[i]));
    return max_bits;
}

/// Returns the first of the 32 `values` that has the maximum absolute value, with its sign.
float find_signed_max_abs(const float* values) {
    const int32_t max_bits = find_max_abs_bits(values);
    int32_t first = 32;
#pragma GCC unroll 1
    for (int32_t i = 0; i < 32; ++i) first = std::min(first, i | (to_abs_bits(values[i]) == max_bits ? 0 : 32));
    return values[first];
}

/// Encodes a Q4_0, Q4_1, Q5_0 or Q5_1 block.
template <typename Block>
void encode_nibbles(const float* values, Block& block) {
    constexpr float level_count = layout::has_high_bits<Block> ? 32 : 16;
    float min_value = 0;
    float scale = 0;
    if constexpr (layout::has_minimum<Block>) {
        float max_value = min_value = values[0];
        for (int i = 1; i < 32; ++i) {
            min_value = std::min(min_value, values[i]);
            max_value = std::max(max_value, values[i]);
        }
        scale = (max_value - min_value) / (level_count - 1);
        block.minimum = float_to_half(min_value);
    } else {
        scale = find_signed_max_abs(values) / (-level_count / 2);
    }
    block.scale = float_to_half(scale);

    constexpr float bias = layout::has_minimum<Block> ? 0.5F : level_count / 2 + 0.5F;
    const float inverse = invert_scale(scale);
    std::array<uint8_t, 32> codes;
    for (int i = 0; i < 32; ++i)
        codes[i] = clamp_and_truncate((values[i] - min_value) * inverse + bias, 0, level_count - 1);
    pack_nibbles(codes.data(), block);
}

void encode_q8_0(const float* values, layout::Q80& block) {
    const float scale = std::bit_cast<float>(find_max_abs_bits(values)) / 127;
    const float inverse = invert_scale(scale);
    block.scale = float_to_half(scale);
    constexpr float just_under_half = 0x1.fffffep-2F;  // with truncation, rounds ties away from zero
    for (int i = 0; i < 32; ++i) {
        const float scaled = values[i] * inverse;
        block.code[i] = clamp_and_truncate(scaled + std::copysign(just_under_half, scaled), -127, 127);
    }
}

template <typename Block, void (*encode)(const float*, Block&)>
void encode_blocks(BlockType type, std::span<const float> values, std::byte* blocks) {
    const size_t block_size = get_block_info(type).block_size;
    assert(values.size() % block_size == 0 && get_block_info(type).block_bytes == sizeof(Block));
    for (size_t index = 0; index < values.size(); index += block_size, blocks += sizeof(Block)) {
        Block block{};
        encode(&values[index], block);
        std::memcpy(blocks, &block, sizeof block);
    }
}

template <typename Convert>
void convert_from_floats(std::span<const float> values, std::byte* stored, Convert convert) {
    for (size_t i = 0; i < values.size(); ++i) {
        const auto value = convert(values[i]);
        std::memcpy(stored + i * sizeof value, &value, sizeof value);
    }
}

}  // namespace

float find_max_abs(std::span<const float> values) {
    return std::bit_cast<float>(find_max_abs_bits(values.data(), values.size()));
}

void quantize(BlockType type, std::span<const float> values, std::byte* blocks) {
    using namespace layout;
    switch (type) {
        case BlockType::F32:
            return convert_from_floats(values, blocks, [](float value) { return value; });
        case BlockType::F16:
            return convert_from_floats(values, blocks, [](float value) { return float_to_half(value); });
        case BlockType::BF16:
            return convert_from_floats(values, blocks, [](float value) { return float_to_bfloat(value); });
        case BlockType::Q4_0:
            return encode_blocks<Q40, encode_nibbles>(type, values, blocks);
        case BlockType::Q4_1:
            return encode_blocks<Q41, encode_nibbles>(type, values, blocks);
        case BlockType::Q5_0:
            return encode_blocks<Q50, encode_nibbles>(type, values, blocks);
        case BlockType::Q5_1:
            return encode_blocks<Q51, encode_nibbles>(type, values, blocks);
        case BlockType::Q8_0:
            return encode_blocks<Q80, encode_q8_0>(type, values, blocks);
        case BlockType::Q4_K:
        case BlockType::Q5_K:
        case BlockType::Q6_K:
            return quantize_by_search(type, values, {}, blocks);
        default:
            throw_error("block type {} can be read but not written", get_block_info(type).name);
    }
}

}  // namespace runnel
