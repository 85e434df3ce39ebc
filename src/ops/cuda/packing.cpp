#include "ops/cuda/packing.h"

#include <cstring>
#include <span>
#include <vector>

#include "base/arithmetic.h"
#include "base/half.h"
#include "ops/cuda/kernels/weight_layouts.h"

namespace runnel::cuda {
namespace {

constexpr int groups_per_step = columns_per_step / 32;
using StepGroups = std::span<const UnpackedGroup, groups_per_step>;

/// Returns a format that represents `type` exactly, except for BF16 values below 2^-31 of the matrix's maximum.
PackedFormat select_packed_format(BlockType type) {
    using enum BlockType;
    if (type == F32) return PackedFormat::F32;
    if (type == F16 || type == BF16) return PackedFormat::F16;
    if (type == Q1_0 || type == Q2_0 || type == TQ1_0 || type == TQ2_0 || type == Q4_0) return PackedFormat::Q4;
    if (type == Q5_0 || type == Q8_0 || type == IQ4_NL) return PackedFormat::Q8;
    if (type == Q4_K) return PackedFormat::Q4K;
    if (type == Q5_K) return PackedFormat::Q5K;
    if (type == IQ1_S || type == IQ1_M || type == IQ3_XXS || type == IQ3_S || type == Q3_K || type == Q6_K)
        return PackedFormat::Q6K;
    return PackedFormat::Other;
}

void set_scales(GroupScales& out, StepGroups groups) {
    for (int i = 0; i < groups_per_step; ++i) out.scales[i] = float_to_half(groups[i].scale);
}

void set_scales(GroupFactors& out, StepGroups groups) {
    out.scale = float_to_half(groups[0].scale);
    out.minimum = float_to_half(groups[0].minimum);
    for (int i = 0; i < groups_per_step; ++i) {
        out.scale_factors[i] = groups[i].scale_factor[0];
        out.minimum_factors[i] = groups[i].minimum_factor[0];
    }
}

void set_scales(UnitFactors& out, StepGroups groups) {
    out.scale = groups[0].scale;
    for (int unit = 0; unit < units_per_step; ++unit) out.scale_factors[unit] = groups[unit / 2].scale_factor[unit % 2];
}

void set_scales(UnitScales& out, StepGroups groups) {
    for (int unit = 0; unit < units_per_step; ++unit) {
        const UnpackedGroup& group = groups[unit / 2];
        out.scales[unit] = group.scale * group.scale_factor[unit % 2];
        out.minimums[unit] = group.minimum * group.minimum_factor[unit % 2];
    }
}

template <typename Layout>
void pack_step(StepGroups groups, int row, std::byte* step) {
    for (int quad_lane = 0; quad_lane < 4; ++quad_lane) {
        std::array<uint32_t, 4> low{};
        std::array<uint32_t, 4> high{};
#pragma GCC unroll 32  // makes the shifts constants
        for (int i = 0; i < 32; ++i) {
            const int column = Layout::get_column(i / 4, 0) + i % 4;
            const uint32_t code =
                groups[column / 32].code[column % 32 + Layout::get_column(0, quad_lane)] + Layout::zero_point;
            const int pair = i / 2;
            low[Layout::get_word_index(pair, 4)] |= (code & 15) << (Layout::get_shift(pair, 4) + 16 * (i % 2));
            high[Layout::get_word_index(pair, Layout::high_bits)] |=
                (code >> 4) << (Layout::get_shift(pair, Layout::high_bits) + 16 * (i % 2));
        }
        const int lane = 4 * row + quad_lane;
        constexpr size_t high_bytes = sizeof(uint32_t) * Layout::high_bits;
        std::memcpy(step + sizeof low * lane, low.data(), sizeof low);
        std::memcpy(step + Layout::high_offset + high_bytes * lane, high.data(), high_bytes);
    }
    typename Layout::Scales scales{};
    set_scales(scales, groups);
    std::memcpy(step + Layout::scales_offset + sizeof scales * row, &scales, sizeof scales);
}

}  // namespace

PackedMatrix describe_packed(const Matrix& matrix) {
    PackedMatrix result{.data = matrix.data,
                        .bias = matrix.bias,
                        .format = select_packed_format(matrix.type),
                        .row_count = matrix.row_count,
                        .step_count = ceil_div(matrix.column_count, columns_per_step),
                        .stack_size = matrix.stack_size,
                        .scale = 1};
    dispatch_layout(result.format, [&]<typename Layout>(Layout) { result.step_bytes = Layout::step_bytes; });
    return result;
}

void pack_tile(const Matrix& matrix, float scale, const std::byte* rows, int row_count, std::byte* tile) {
    const PackedMatrix packed = describe_packed(matrix);
    const size_t row_bytes = get_stored_size(matrix.type, matrix.column_count);
    dispatch_layout(packed.format, [&]<typename Layout>(Layout) {
        if constexpr (Layout::is_quantized) {
            std::vector<UnpackedGroup> groups(size_t{groups_per_step} * packed.step_count);  // padding groups stay zero
            for (int row = 0; row < row_count; ++row) {
                unpack_groups(matrix.type, rows + row * row_bytes, std::span(groups).first(matrix.column_count / 32));
                for (size_t step = 0; step < groups.size() / groups_per_step; ++step) {
                    pack_step<Layout>(StepGroups(&groups[step * groups_per_step], groups_per_step), row,
                                      tile + step * Layout::step_bytes);
                }
            }
        } else {
            for (int row = 0; row < row_count; ++row) {
                std::byte* const packed_row = tile + row * (packed.get_tile_bytes() / weight_tile_rows);
                std::memcpy(packed_row, rows + row * row_bytes, row_bytes);
                if (matrix.type != BlockType::BF16) continue;
                for (uint16_t& value : std::span(reinterpret_cast<uint16_t*>(packed_row), matrix.column_count))
                    value = float_to_half(bfloat_to_float(value) / scale);
            }
        }
    });
}

}  // namespace runnel::cuda
