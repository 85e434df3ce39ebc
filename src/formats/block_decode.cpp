#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>
#include <cstring>
#include <utility>

#include "base/half.h"
#include "formats/block_layouts.h"
#include "formats/block_types.h"
#include "formats/codebook.h"
#include "formats/grid_decode.h"

namespace runnel {
namespace {

using layout::get_bits;

void set_factors(UnpackedGroup& group, float scale, float minimum, int scale_factor = 1, int minimum_factor = 1) {
    group.scale = scale;
    group.minimum = minimum;
    group.scale_factor[0] = group.scale_factor[1] = scale_factor;
    group.minimum_factor[0] = group.minimum_factor[1] = minimum_factor;
}

void unpack_nibble_group(const uint8_t* nibbles, float scale, int scale_factor, UnpackedGroup& group) {
    for (int i = 0; i < 16; ++i) {
        group.code[i] = nibbles[i] & 15;
        group.code[i + 16] = nibbles[i] >> 4;
    }
    set_factors(group, scale, 0, scale_factor);
}

/// Unpacks a Q4_0, Q4_1, Q5_0 or Q5_1 block.
template <typename Block>
void unpack_nibbles(const Block& block, UnpackedGroup* out) {
    constexpr int zero_point = layout::has_minimum<Block> ? 0 : layout::has_high_bits<Block> ? 16 : 8;
    for (int i = 0; i < 16; ++i) {
        out->code[i] = (block.low[i] & 15) - zero_point;
        out->code[i + 16] = (block.low[i] >> 4) - zero_point;
    }
    if constexpr (layout::has_high_bits<Block>) {
        for (int i = 0; i < 32; ++i) out->code[i] += 16 * get_bits(block.high[i / 8], i % 8, 1);
    }
    float offset = 0;
    if constexpr (layout::has_minimum<Block>) offset = -half_to_float(block.minimum);
    set_factors(*out, half_to_float(block.scale), offset);
}

void unpack_q8_0(const layout::Q80& block, UnpackedGroup* out) {
    std::memcpy(out->code, block.code, sizeof block.code);
    set_factors(*out, half_to_float(block.scale), 0);
}

void unpack_iq4_nl(const layout::Q40& block, UnpackedGroup* out) {
    unpack_nibble_group(block.low, half_to_float(block.scale), 1, *out);
}

void unpack_mxfp4(const layout::Mxfp4& block, UnpackedGroup* out) {
    unpack_nibble_group(block.low, std::ldexp(1.0F, block.exponent - 128), 1, *out);
}

void unpack_iq4_xs(const layout::Iq4Xs& block, UnpackedGroup* out) {
    for (int g = 0; g < 8; ++g) {
        const int scale =
            get_bits(block.scales_low[g / 2], 4 * (g % 2), 4) + 16 * get_bits(block.scales_high, 2 * g, 2) - 32;
        unpack_nibble_group(block.low + 16 * g, half_to_float(block.scale), scale, out[g]);
    }
}

/// Returns value `i` of group `g` from a 64-byte `plane` of 256 two-bit values.
int extract_two_bits(const uint8_t* plane, int g, int i) {
    return get_bits(plane[32 * (g / 4) + i], 2 * (g % 4), 2);
}

void unpack_q2_k(const layout::Q2K& block, UnpackedGroup* out) {
    for (int g = 0; g < 8; ++g) {
        for (int i = 0; i < 32; ++i) out[g].code[i] = extract_two_bits(block.low, g, i);
        set_factors(out[g], half_to_float(block.scale), half_to_float(block.offset));
        for (int half = 0; half < 2; ++half) {
            out[g].scale_factor[half] = get_bits(block.scales[2 * g + half], 0, 4);
            out[g].minimum_factor[half] = get_bits(block.scales[2 * g + half], 4, 4);
        }
    }
}

void unpack_q3_k(const layout::Q3K& block, UnpackedGroup* out) {
    for (int g = 0; g < 8; ++g) {
        for (int i = 0; i < 32; ++i)
            out[g].code[i] = extract_two_bits(block.low, g, i) + 4 * get_bits(block.high[i], g, 1) - 4;
        set_factors(out[g], half_to_float(block.scale), 0);
        for (int half = 0; half < 2; ++half) {
            const int scale_index = 2 * g + half;
            const int low = get_bits(block.scales[scale_index % 8], 4 * (scale_index / 8), 4);
            const int high = get_bits(block.scales[8 + scale_index % 4], 2 * (scale_index / 4), 2);
            out[g].scale_factor[half] = low + 16 * high - 32;
        }
    }
}

/// Unpacks a Q4_K or Q5_K block.
template <typename Block>
void unpack_k_with_offsets(const Block& block, UnpackedGroup* out) {
    const float block_scale = half_to_float(block.scale);
    const float block_offset = half_to_float(block.offset);
    const uint8_t* scales = block.scales;
#pragma GCC unroll 8  // makes the shift amounts compile-time constants
    for (int g = 0; g < 8; ++g) {
        for (int i = 0; i < 32; ++i) {
            int code = get_bits(block.low[32 * (g / 2) + i], 4 * (g % 2), 4);
            if constexpr (layout::has_high_bits<Block>) code |= get_bits(block.high[i], g, 1) << 4;
            out[g].code[i] = code;
        }
        const int scale =
            g < 4 ? get_bits(scales[g], 0, 6) : get_bits(scales[g + 4], 0, 4) + 16 * get_bits(scales[g - 4], 6, 2);
        const int offset =
            g < 4 ? get_bits(scales[g + 4], 0, 6) : get_bits(scales[g + 4], 4, 4) + 16 * get_bits(scales[g], 6, 2);
        set_factors(out[g], block_scale, block_offset, scale, offset);
    }
}

void unpack_q6_k(const layout::Q6K& block, UnpackedGroup* out) {
    const float block_scale = half_to_float(block.scale);
#pragma GCC unroll 8
    for (int g = 0; g < 8; ++g) {
        const uint8_t* low = block.low + 64 * (g / 4) + 32 * (g % 2);
        for (int i = 0; i < 32; ++i) {
            out[g].code[i] = get_bits(low[i], 4 * (g / 2 % 2), 4) + 16 * extract_two_bits(block.high, g, i) - 32;
        }
        set_factors(out[g], block_scale, 0, block.scales[2 * g]);
        out[g].scale_factor[1] = block.scales[2 * g + 1];
    }
}

void unpack_q1_0(const layout::Q40& block, UnpackedGroup* out) {
    for (int g = 0; g < 4; ++g) {
#pragma GCC unroll 32
        for (int i = 0; i < 32; ++i) out[g].code[i] = 2 * get_bits(block.low[4 * g + i / 8], i % 8, 1) - 1;
        set_factors(out[g], half_to_float(block.scale), 0);
    }
}

void unpack_q2_0(const layout::Q40& block, UnpackedGroup* out) {
    for (int g = 0; g < 2; ++g) {
#pragma GCC unroll 32
        for (int i = 0; i < 32; ++i) out[g].code[i] = get_bits(block.low[8 * g + i / 4], 2 * (i % 4), 2) - 1;
        set_factors(out[g], half_to_float(block.scale), 0);
    }
}

/// Writes the first `digit_count` base-3 digits of each fraction to `codes`. Returns the end of the written codes.
template <size_t Count>
int8_t* decode_ternary_codes(std::array<uint8_t, Count> fractions, int digit_count, int8_t* codes) {
    for (int n = 0; n < digit_count; ++n) {
        for (uint8_t& fraction : fractions) {
            *codes++ = (3 * fraction >> 8) - 1;
            fraction *= 3;
        }
    }
    return codes;
}

void unpack_tq1_0(const layout::Tq10& block, UnpackedGroup* out) {
    std::array<int8_t, 256> codes;
    int8_t* next = decode_ternary_codes(std::to_array(block.first), 5, codes.data());
    next = decode_ternary_codes(std::to_array(block.middle), 5, next);
    decode_ternary_codes(std::to_array(block.last), 4, next);
    for (int g = 0; g < 8; ++g) {
        std::copy_n(&codes[32 * g], 32, out[g].code);
        set_factors(out[g], half_to_float(block.scale), 0);
    }
}

void unpack_tq2_0(const layout::Tq20& block, UnpackedGroup* out) {
#pragma GCC unroll 8
    for (int g = 0; g < 8; ++g) {
        for (int i = 0; i < 32; ++i) out[g].code[i] = extract_two_bits(block.low, g, i) - 1;
        set_factors(out[g], half_to_float(block.scale), 0);
    }
}

template <typename Block, void (*unpack)(const Block&, UnpackedGroup*)>
void unpack_blocks(BlockType type, const std::byte* blocks, std::span<UnpackedGroup> out) {
    const size_t groups_per_block = get_block_info(type).block_size / 32;
    assert(out.size() % groups_per_block == 0 && get_block_info(type).block_bytes == sizeof(Block));
    for (size_t index = 0; index < out.size(); index += groups_per_block, blocks += sizeof(Block)) {
        Block block;
        std::memcpy(&block, blocks, sizeof block);
        unpack(block, &out[index]);
    }
}

template <typename Stored, typename Convert>
void convert_to_floats(const std::byte* stored, std::span<float> out, Convert convert) {
    for (size_t i = 0; i < out.size(); ++i) {
        Stored value;
        std::memcpy(&value, stored + i * sizeof value, sizeof value);
        out[i] = static_cast<float>(convert(value));
    }
}

/// Bypasses UnpackedGroup, whose integer factors cannot represent the ratio of two NVFP4 scales in one group.
void dequantize_nvfp4(const std::byte* blocks, std::span<float> out) {
    static constexpr Codebook codebook = *find_codebook(BlockType::NVFP4);
    for (float* values = out.data(); values != out.data() + out.size(); blocks += sizeof(layout::Nvfp4)) {
        layout::Nvfp4 block;
        std::memcpy(&block, blocks, sizeof block);
        for (int sub_block = 0; sub_block < 4; ++sub_block, values += 16) {
            // The E4M3 scale has the bit layout of a binary16 except for the exponent bias. NaN is treated as 0.
            const uint8_t stored = block.scales[sub_block];
            const float scale = stored == 0x7F ? 0 : 128 * half_to_float(get_bits(stored, 0, 7) << 7);
            for (int i = 0; i < 16; ++i)
                values[i] = scale * codebook.codes[get_bits(block.low[sub_block][i % 8], 4 * (i / 8), 4)];
        }
    }
}

void dequantize_groups(BlockType type, const std::byte* blocks, std::span<float> out) {
    std::array<UnpackedGroup, 64> groups;
    while (!out.empty()) {
        const size_t group_count = std::min(groups.size(), out.size() / 32);
        unpack_groups(type, blocks, {groups.data(), group_count});
        for (size_t half = 0; half < 2 * group_count; ++half) {
            const UnpackedGroup& group = groups[half / 2];
            const float scale = group.scale * group.scale_factor[half % 2];
            const float offset = group.minimum * group.minimum_factor[half % 2];
            for (size_t i = 0; i < 16; ++i) out[16 * half + i] = scale * group.code[16 * (half % 2) + i] - offset;
        }
        blocks += get_stored_size(type, 32 * group_count);
        out = out.subspan(32 * group_count);
    }
}

}  // namespace

void unpack_raw_groups(BlockType type, const std::byte* blocks, std::span<UnpackedGroup> out) {
    using namespace layout;
    using Unpacker = std::pair<BlockType, void (*)(BlockType, const std::byte*, std::span<UnpackedGroup>)>;
    static constexpr Unpacker unpackers[] = {
        {BlockType::Q4_0, unpack_blocks<Q40, unpack_nibbles>},
        {BlockType::Q4_1, unpack_blocks<Q41, unpack_nibbles>},
        {BlockType::Q5_0, unpack_blocks<Q50, unpack_nibbles>},
        {BlockType::Q5_1, unpack_blocks<Q51, unpack_nibbles>},
        {BlockType::Q8_0, unpack_blocks<Q80, unpack_q8_0>},
        {BlockType::Q2_K, unpack_blocks<Q2K, unpack_q2_k>},
        {BlockType::Q3_K, unpack_blocks<Q3K, unpack_q3_k>},
        {BlockType::Q4_K, unpack_blocks<Q4K, unpack_k_with_offsets>},
        {BlockType::Q5_K, unpack_blocks<Q5K, unpack_k_with_offsets>},
        {BlockType::Q6_K, unpack_blocks<Q6K, unpack_q6_k>},
        {BlockType::Q1_0, unpack_blocks<Q40, unpack_q1_0>},
        {BlockType::Q2_0, unpack_blocks<Q40, unpack_q2_0>},
        {BlockType::TQ1_0, unpack_blocks<Tq10, unpack_tq1_0>},
        {BlockType::TQ2_0, unpack_blocks<Tq20, unpack_tq2_0>},
        {BlockType::IQ1_S, unpack_blocks<Iq1S, unpack_iq1_s>},
        {BlockType::IQ1_M, unpack_blocks<Iq1M, unpack_iq1_m>},
        {BlockType::IQ2_XXS, unpack_blocks<Iq2Xxs, unpack_iq2_xxs>},
        {BlockType::IQ2_XS, unpack_blocks<Iq2Xs, unpack_iq2_xs>},
        {BlockType::IQ2_S, unpack_blocks<Iq2S, unpack_iq2_s>},
        {BlockType::IQ3_XXS, unpack_blocks<Iq3Xxs, unpack_iq3_xxs>},
        {BlockType::IQ3_S, unpack_blocks<Iq3S, unpack_iq3_s>},
        {BlockType::IQ4_NL, unpack_blocks<Q40, unpack_iq4_nl>},
        {BlockType::IQ4_XS, unpack_blocks<Iq4Xs, unpack_iq4_xs>},
        {BlockType::MXFP4, unpack_blocks<Mxfp4, unpack_mxfp4>},
    };
    const Unpacker* const unpacker = std::ranges::find(unpackers, type, &Unpacker::first);
    assert(unpacker != std::end(unpackers));
    unpacker->second(type, blocks, out);
}

void unpack_groups(BlockType type, const std::byte* blocks, std::span<UnpackedGroup> out) {
    unpack_raw_groups(type, blocks, out);
    const std::optional<Codebook> codebook = find_codebook(type);
    if (!codebook) return;
    for (UnpackedGroup& group : out) {
        for (int8_t& code : group.code) code = codebook->codes[code];
        group.scale *= codebook->unit;
    }
}

void dequantize(BlockType type, const std::byte* blocks, std::span<float> out) {
    assert(out.size() % get_block_info(type).block_size == 0);
    const auto identity = [](auto value) { return value; };
    switch (type) {
        case BlockType::F32:
            return convert_to_floats<float>(blocks, out, identity);
        case BlockType::I32:
            return convert_to_floats<int32_t>(blocks, out, identity);
        case BlockType::I64:
            return convert_to_floats<int64_t>(blocks, out, identity);
        case BlockType::F16:
            return convert_to_floats<Half>(blocks, out, [](Half value) { return half_to_float(value); });
        case BlockType::BF16:
            return convert_to_floats<uint16_t>(blocks, out, [](uint16_t value) { return bfloat_to_float(value); });
        case BlockType::NVFP4:
            return dequantize_nvfp4(blocks, out);
        default:
            return dequantize_groups(type, blocks, out);
    }
}

}  // namespace runnel
