#pragma once

// The device memory layouts of weights, shared by the packing code and the kernels.
//
// In each step of 128 columns, a lane holds 32 weights of one row, as eight units of four consecutive columns.

#include <cstddef>
#include <cstdint>

#include "ops/cuda/kernels/arguments.h"
#include "ops/cuda/kernels/fragments.h"

namespace runnel::cuda {

constexpr int units_per_step = 8;
constexpr int lanes_per_tile = 4 * weight_tile_rows;  ///< one quad per row

/// Float weights stay row-major, as cuBLASLt requires. A lane loads 16 of every 64 bytes.
template <PackedFormat type>
struct FloatLayout {
    static constexpr PackedFormat format = type;
    static constexpr bool is_quantized = false;
    static constexpr int value_bytes = type == PackedFormat::F32 ? 4 : 2;
    static constexpr int step_bytes = weight_tile_rows * columns_per_step * value_bytes;

    static constexpr int get_column(int unit, int quad_lane) {
        return type == PackedFormat::F32 ? 16 * unit + 4 * quad_lane : 32 * (unit / 2) + 8 * quad_lane + 4 * (unit % 2);
    }
};

// The scales of one row in one step. weight = scale * code - minimum; a scale and minimum cover units_per_scale units.

struct alignas(8) GroupScales {
    static constexpr int units_per_scale = 2;
    static constexpr bool has_minimum = false;
    std::array<uint16_t, 4> scales;  ///< F16
};

struct alignas(4) GroupFactors {
    static constexpr int units_per_scale = 2;
    static constexpr bool has_minimum = true;
    uint16_t scale;  ///< `scale` and `minimum` are F16
    uint16_t minimum;
    std::array<int8_t, 4> scale_factors;
    std::array<int8_t, 4> minimum_factors;
};

struct UnitFactors {
    static constexpr int units_per_scale = 1;
    static constexpr bool has_minimum = false;
    float scale;
    std::array<int8_t, units_per_step> scale_factors;
};

struct alignas(16) UnitScales {
    static constexpr int units_per_scale = 1;
    static constexpr bool has_minimum = true;
    std::array<float, units_per_step> scales;
    std::array<float, units_per_step> minimums;
};

/// Quantized weights are stored as [tile][step]. A step has three planes: the low four bits of the codes by lane, their
/// remaining bits by lane, and the scales by row. A lane's codes form 16 pairs, with the first code in the low half of
/// a word and the second in the high half, so that a pair converts directly to packed BF16.
template <int code_bits, int stored_zero, typename RowScales>
struct QuantizedLayout {
    using Scales = RowScales;
    static constexpr bool is_quantized = true;
    static constexpr int high_bits = code_bits - 4;  ///< also a lane's word count in the high plane
    static constexpr int zero_point = stored_zero;   ///< the stored code that represents 0
    static constexpr int high_offset = lanes_per_tile * 16;
    static constexpr int scales_offset = high_offset + lanes_per_tile * 4 * high_bits;
    static constexpr int step_bytes = scales_offset + weight_tile_rows * sizeof(Scales);

    static constexpr int get_column(int unit, int quad_lane) { return 16 * unit + 4 * quad_lane; }
    static constexpr int get_word_index(int pair, int plane_bits) { return pair * plane_bits / 16; }
    static constexpr int get_shift(int pair, int plane_bits) { return pair * plane_bits % 16; }
};

/// Calls visit(layout) with the layout type of `format`.
template <typename Visit>
constexpr void dispatch_layout(PackedFormat format, const Visit& visit) {
    switch (format) {
        case PackedFormat::F32:
            return visit(FloatLayout<PackedFormat::F32>());
        case PackedFormat::F16:
            return visit(FloatLayout<PackedFormat::F16>());
        case PackedFormat::Q4:
            return visit(QuantizedLayout<4, 8, GroupScales>());
        case PackedFormat::Q8:
            return visit(QuantizedLayout<8, 128, GroupScales>());
        case PackedFormat::Q4K:
            return visit(QuantizedLayout<4, 0, GroupFactors>());
        case PackedFormat::Q5K:
            return visit(QuantizedLayout<6, 0, GroupFactors>());
        case PackedFormat::Q6K:
            return visit(QuantizedLayout<6, 32, UnitFactors>());
        case PackedFormat::Other:
            return visit(QuantizedLayout<8, 128, UnitScales>());
    }
}

constexpr bool is_float_format(PackedFormat format) {
    return format == PackedFormat::F32 || format == PackedFormat::F16;
}

}  // namespace runnel::cuda
