#pragma once

#include <bit>
#include <cstdint>

#include "base/half.h"

/// File layouts of the quantized blocks. Access them with memcpy, because files need not align them.
namespace runnel::layout {

static_assert(std::endian::native == std::endian::little, "GGUF and safetensors data is used without byte swaps");

constexpr int get_bits(unsigned word, int offset, int bit_count) {
    return static_cast<int>((word >> offset) & ((1U << bit_count) - 1));
}

/// Q4_0, Q5_0, Q4_1 and Q5_1 store values 0-15 in the low nibbles of `low` and values 16-31 in the high nibbles.
/// Q1_0 (128 one-bit values) and Q2_0 (64 two-bit values) also use Q40, with the least significant bits first.
struct Q40 {
    Half scale;
    uint8_t low[16];
};

struct Q41 {
    Half scale;
    Half minimum;
    uint8_t low[16];
};

struct Q50 {
    Half scale;
    uint8_t high[4];  ///< bit i is the fifth bit of value i
    uint8_t low[16];
};

struct Q51 {
    Half scale;
    Half minimum;
    uint8_t high[4];
    uint8_t low[16];
};

struct Q80 {
    Half scale;
    int8_t code[32];
};

struct Mxfp4 {
    uint8_t exponent;
    uint8_t low[16];
};

struct Nvfp4 {
    uint8_t scales[4];  ///< unsigned 8-bit floats, one per 16 values
    uint8_t low[4][8];  ///< per scale, values 0-7 in the low nibbles and values 8-15 in the high nibbles
};

/// Each byte is a fraction of 256 whose leading base-3 digits are the codes.
struct Tq10 {
    uint8_t first[32];   ///< digit n of byte i is value 32n + i
    uint8_t middle[16];  ///< digit n of byte i is value 160 + 16n + i
    uint8_t last[4];     ///< digit n of byte i is value 240 + 4n + i
    Half scale;
};

struct Tq20 {
    uint8_t low[64];
    Half scale;
};

/// A K-quant block has 256 values in groups. Each group's integer scale and offset multiply those of the block.
struct Q2K {
    uint8_t scales[16];  ///< a 4-bit scale and a 4-bit offset per group
    uint8_t low[64];
    Half scale;
    Half offset;
};

struct Q3K {
    uint8_t high[32];
    uint8_t low[64];
    uint8_t scales[12];  ///< sixteen 6-bit scales
    Half scale;
};

struct Q4K {
    Half scale;
    Half offset;
    uint8_t scales[12];  ///< eight 6-bit scales and eight 6-bit offsets
    uint8_t low[128];
};

struct Q5K {
    Half scale;
    Half offset;
    uint8_t scales[12];
    uint8_t high[32];
    uint8_t low[128];
};

struct Q6K {
    uint8_t low[128];
    uint8_t high[64];
    int8_t scales[16];
    Half scale;
};

struct Iq4Xs {
    Half scale;
    uint16_t scales_high;
    uint8_t scales_low[4];
    uint8_t low[128];
};

/// An IQ1 to IQ3 block has eight groups of four 8-value subgroups. A subgroup is one grid point (two for IQ3), and
/// `indices` holds the low 8 bits of each point's index. Each group or half group has an integer scale.
struct Iq1S {
    Half scale;
    uint8_t indices[8][4];
    uint16_t groups[8];  ///< 3 high bits of each index, a 3-bit scale, and the sign of the delta
};

struct Iq1M {
    uint8_t indices[8][4];
    uint16_t subgroups[8];  ///< per subgroup, 3 high bits of the index and the sign of the delta
    uint16_t scales[4];     ///< four 3-bit scales, then one nibble of the block scale
};

/// Seven sign bits for each of four subgroups, and a 4-bit scale.
struct SignsAndScale {
    uint16_t halves[2];

    int get_signs(int subgroup) const { return get_bits(std::bit_cast<uint32_t>(halves), 7 * subgroup, 7); }
    int get_scale() const { return halves[1] >> 12; }
};

struct Iq2Xxs {
    Half scale;
    struct {
        uint8_t indices[4];
        SignsAndScale signs_and_scale;
    } groups[8];
};

struct Iq2Xs {
    Half scale;
    uint16_t subgroups[8][4];  ///< a 9-bit index and seven sign bits
    uint8_t scales[8];
};

struct Iq2S {
    Half scale;
    uint8_t indices[8][4];
    uint8_t signs[8][4];
    uint8_t high[8];  ///< 2 high bits of each index
    uint8_t scales[8];
};

struct Iq3Xxs {
    Half scale;
    uint8_t indices[8][8];
    SignsAndScale groups[8];
};

struct Iq3S {
    Half scale;
    uint8_t indices[8][8];
    uint8_t high[8];  ///< 1 high bit of each index
    uint8_t signs[8][4];
    uint8_t scales[4];
};

template <typename Block>
constexpr bool has_minimum = requires(Block block) { block.minimum; };

template <typename Block>
constexpr bool has_high_bits = requires(Block block) { block.high; };

}  // namespace runnel::layout
