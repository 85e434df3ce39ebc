#pragma once

// Matmul of float activations with float weights or with cached keys and values.

#include "base/arithmetic.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/kernels/vectors.h"
#include "ops/cpu/packing.h"

namespace runnel::cpu {

/// Q8_0 means unscaled int8 values here; the caller applies their scale.
template <BlockType Type>
constexpr int element_bytes = Type == BlockType::F32    ? 4
                              : Type == BlockType::Q8_0 ? 1
                                                        : 2;

template <typename Isa, BlockType Type>
RUNNEL_INLINE typename Isa::Float load_floats(const std::byte* source) {
    using Float = typename Isa::Float;
    if constexpr (Type == BlockType::F32) return load<Float>(source);
    if constexpr (Type == BlockType::F16) return Isa::load_f16(source);
    if constexpr (Type == BlockType::BF16) return bit_cast_to<Float>(Isa::load_uint16(source) << 16);
    if constexpr (Type == BlockType::Q8_0) return to_float<Isa>(Isa::load_int8(source));
}

/// The address to prefetch during a matmul is base + offset; the offset advances with each column.
struct PrefetchCursor {
    const std::byte* base;
    size_t offset;
    size_t bytes_per_column;
};

/// sums[r] += x[r][k] * panel[k] for k in [0, depth), in that order. Rows of `x` are `Stride` floats apart.
template <typename Isa, BlockType Type, int Stride, int Rows>
RUNNEL_INLINE void accumulate_columns(const std::byte* panel, const float* x, int depth,
                                      typename Isa::Float (&sums)[Rows][2], PrefetchCursor& cursor) {
    constexpr int vector_bytes = Isa::lane_count * element_bytes<Type>;
#pragma GCC unroll 2
    for (int k = 0; k < depth; ++k, panel += 2 * vector_bytes, cursor.offset += cursor.bytes_per_column) {
        prefetch(cursor.base, cursor.offset);
        const auto low = load_floats<Isa, Type>(panel);
        const auto high = load_floats<Isa, Type>(panel + vector_bytes);
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r) {
            const auto value = splat<Isa>(x[r * Stride + k]);
            sums[r][0] = Isa::fma(low, value, sums[r][0]);
            sums[r][1] = Isa::fma(high, value, sums[r][1]);
        }
    }
}

/// Splits the rows evenly into the fewest register tiles and calls body(first, Constant<count>) for each tile.
template <typename Isa, typename Body>
RUNNEL_INLINE void for_each_float_tile(int row_count, const Body& body) {
    for (int first = 0, tiles_left = ceil_div(row_count, Isa::float_tile_rows); tiles_left > 0; --tiles_left) {
        const int count = ceil_div(row_count - first, tiles_left);
        dispatch_constant<Isa::float_tile_rows>(count, [&](auto constant) { body(first, constant); });
        first += count;
    }
}

template <typename Isa, BlockType Type, int Rows>
void multiply_float_tile(const std::byte* panel, const float* x, int group_count, int row_count, float* out,
                         PrefetchCursor cursor) {
    typename Isa::Float sums[Rows][2] = {};
    for (int g = 0; g < group_count; ++g) {
        accumulate_columns<Isa, Type, group_size>(panel, x, group_size, sums, cursor);
        panel += group_size * Isa::rows_per_panel * element_bytes<Type>;
        x += row_count * group_size;
    }
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
        store(out + r * output_tile_size, sums[r][0]);
        store(out + r * output_tile_size + Isa::lane_count, sums[r][1]);
    }
}

template <typename Isa, BlockType Type>
void multiply_floats(const MatmulArgs& args) {
    constexpr size_t column_bytes = Isa::rows_per_panel * element_bytes<Type>;
    const size_t panel_bytes = column_bytes * group_size * args.group_count;
    const size_t tile_count = ceil_div(args.row_count, Isa::float_tile_rows);
    for (int p = 0; p < output_tile_size / Isa::rows_per_panel; ++p) {
        const std::byte* const panel = args.weights.codes + p * panel_bytes;
        // A single tile prefetches within its panel. Several tiles each prefetch a part of the next panel.
        PrefetchCursor cursor{panel, tile_count == 1 ? prefetch_distance : panel_bytes,
                              ceil_div<size_t>(column_bytes, tile_count)};
        for_each_float_tile<Isa>(args.row_count, [&](int first, auto count) {
            multiply_float_tile<Isa, Type, count.value>(
                panel, static_cast<const float*>(args.input) + first * group_size, args.group_count, args.row_count,
                args.sums + first * output_tile_size + p * Isa::rows_per_panel, cursor);
            cursor.offset += panel_bytes / tile_count;
        });
    }
}

}  // namespace runnel::cpu
