#pragma once

// Integer matmul. Each weight group is multiplied by all rows before the next is loaded, so extra rows add arithmetic
// but no memory traffic. Integer sums are exact, so a row's result is the same in every tile.

#include "ops/cpu/kernels.h"
#include "ops/cpu/kernels/group_weights.h"

namespace runnel::cpu {

template <typename Weights>
using UnpackedCodes = typename Weights::Int[Weights::step_count];

/// `source` is a GroupWeights or its UnpackedCodes.
template <typename Source>
RUNNEL_INLINE auto get_codes(const Source& source, int step) {
    if constexpr (std::is_array_v<Source>) {
        return source[step];
    } else {
        return source.load_codes(step);
    }
}

/// Adds the products of steps [first_step, first_step + Steps) to each row's partial sums.
template <typename Isa, typename Weights, int Steps, typename Source, int Rows, int Width>
RUNNEL_INLINE void accumulate_steps(const Source (&source)[Width], const typename Weights::Input* x, int first_step,
                                    typename Isa::Int (&partial)[Rows][Width]) {
    using Int = typename Isa::Int;
    if constexpr (Rows % 2 == 0 && requires { &Isa::dot_row_pair; }) {
#pragma GCC unroll 4
        for (int v = 0; v < Width; ++v) {
            Int codes[Steps];
#pragma GCC unroll 8
            for (int i = 0; i < Steps; ++i) codes[i] = get_codes(source[v], first_step + i);
#pragma GCC unroll 8
            for (int r = 0; r < Rows; r += 2) {
                Isa::dot_row_pair(partial[r][v], partial[r + 1][v], codes, x[r].codes + 4 * first_step,
                                  x[r + 1].codes + 4 * first_step, Steps);
            }
        }
    } else {
#pragma GCC unroll 16
        for (int step = first_step; step < first_step + Steps; ++step) {
            Int codes[Width];
#pragma GCC unroll 4
            for (int v = 0; v < Width; ++v) codes[v] = get_codes(source[v], step);
#pragma GCC unroll 8
            for (int r = 0; r < Rows; ++r) {
                const Int word = splat_word<Isa>(x[r].codes + step * (group_size / Weights::step_count));
#pragma GCC unroll 4
                for (int v = 0; v < Width; ++v) {
                    if constexpr (Weights::uses_int16) {
                        partial[r][v] = Isa::dot_int16(partial[r][v], codes[v], word);
                    } else {
                        partial[r][v] = Isa::dot_int8(partial[r][v], codes[v], word);
                    }
                }
            }
        }
    }
}

/// Returns the sum of x.half_bias[i] * factors[i] over both halves of the group.
template <typename Isa>
RUNNEL_INLINE typename Isa::Int sum_weighted_biases(const Int8Group& x, const typename Isa::Int (&factors)[2]) {
    return Isa::widen_sums(splat_word<Isa>(&x.half_bias[0]), factors[0]) +
           Isa::widen_sums(splat_word<Isa>(&x.half_bias[1]), factors[1]);
}

/// Returns `sum` plus a group's integer `products`, with the scales, zero point and minimums applied.
template <typename Isa, typename Weights>
RUNNEL_INLINE typename Isa::Float add_scaled(typename Isa::Float sum, typename Isa::Int products, const Weights& w,
                                             const typename Weights::Input& x) {
    if constexpr (Weights::widens_each_step) products += 2 * sum_weighted_biases<Isa>(x, w.scale_factors);
    const auto total = to_float<Isa>(products);
    const auto x_scale = splat<Isa>(x.scale);
    if constexpr (Weights::packing.bits == 16) {
        return Isa::fma(total, x_scale, sum);
    } else if constexpr (Weights::zero_point == 8) {
        return Isa::fma(Isa::fma(total, x_scale, splat<Isa>(x.minus_8_sum)), w.scale, sum);
    } else {
        sum = Isa::fma(total * x_scale, w.scale, sum);
        if constexpr (Weights::has_half_factors && Weights::packing.has_minimum) {
            return Isa::fma(to_float<Isa>(sum_weighted_biases<Isa>(x, w.minimum_factors)) * x_scale, w.offset, sum);
        } else if constexpr (!Weights::has_half_factors && (Weights::packing.has_minimum || Weights::zero_point != 0)) {
            return Isa::fma(splat<Isa>(x.minus_8_sum), w.offset, sum);
        }
        return sum;
    }
}

/// Multiplies `Rows` rows by `Width` vectors of weights, which are two from each output tile.
template <typename Isa, int Rows, typename Weights, typename Source, int Width>
RUNNEL_INLINE void accumulate_tile(const Weights (&weights)[Width], const Source (&source)[Width],
                                   const typename Weights::Input* x, float* sums) {
    using Int = typename Isa::Int;
    constexpr int steps_per_chain = Weights::step_count / Weights::chain_count;

    Int totals[Rows][Width];
#pragma GCC unroll 8
    for (int chain = 0; chain < Weights::chain_count; ++chain) {
        Int partial[Rows][Width];
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
            Int bias{};
            if constexpr (Weights::has_half_factors && !Weights::widens_each_step) {
                bias = splat_word<Isa>(&x[r].half_bias[chain]) * (Weights::zero_point / 32);
            }
#pragma GCC unroll 4
            for (int v = 0; v < Width; ++v) partial[r][v] = bias;
        }
        accumulate_steps<Isa, Weights, steps_per_chain>(source, x, chain * steps_per_chain, partial);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
            for (int v = 0; v < Width; ++v) {
                const Int widened = weights[v].widen_chain(partial[r][v], chain);
                totals[r][v] = chain == 0 ? widened : totals[r][v] + widened;
            }
        }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
        const auto locate_sums = [&](int v) __attribute__((always_inline)) {
            return sums + v / 2 * tile_sum_count + r * output_tile_size + v % 2 * Isa::lane_count;
        };
        typename Isa::Float results[Width];
#pragma GCC unroll 4
        for (int v = 0; v < Width; ++v)
            results[v] = add_scaled<Isa>(load<typename Isa::Float>(locate_sums(v)), totals[r][v], weights[v], x[r]);
#pragma GCC unroll 4
        for (int v = 0; v < Width; ++v) store(locate_sums(v), results[v]);
    }
}

/// Multiplies one group by every row: first in full register tiles, then in pairs, then a single row.
template <typename Isa, typename Weights, typename Source, int Width>
RUNNEL_INLINE void accumulate_rows(const Weights (&weights)[Width], const Source (&source)[Width],
                                   const typename Weights::Input* x, int row_count, float* sums) {
    const auto accumulate_tiles = [&](auto rows) __attribute__((always_inline)) {
        for (; row_count >= rows.value;
             row_count -= rows.value, x += rows.value, sums += rows.value * output_tile_size) {
            // Codes that do not fit in registers should be reloaded from memory at each use. Without this barrier, the
            // compiler keeps some codes in registers and spills the sums.
            if constexpr (!std::is_array_v<Source>) {
                asm("" : : : "memory");
            } else if constexpr (Width * Weights::step_count >= Isa::register_count) {
                asm("" : : "r"(source) : "memory");
            }
            accumulate_tile<Isa, rows.value>(weights, source, x, sums);
        }
    };
    constexpr int tile_rows = Width == 2 ? Weights::tile_rows : Weights::paired_tile_rows;
    accumulate_tiles(Constant<tile_rows>{});
    if constexpr (tile_rows > 2) accumulate_tiles(Constant<2>{});
    if constexpr (tile_rows > 1) accumulate_tiles(Constant<1>{});
}

template <typename Isa, int Bytes>
RUNNEL_INLINE void prefetch_ahead(const std::byte* stream) {
#pragma GCC unroll 8
    for (int i = 0; i < Bytes; i += cache_line_bytes) prefetch(stream, stream_prefetch_distance + i);
}

/// Returns the next panel. `Rows` = 0 accepts any row count; otherwise the rows form one register tile, and unpacking
/// is interleaved with multiplication. With a `Width` of 4, also multiplies the panel of the second output tile.
template <typename Isa, PackedFormat Format, int Rows, int Width = 2>
Panel multiply_quantized_panel(Panel panel, const MatmulArgs& args, float* sums, const Codebook& codebook) {
    using Weights = GroupWeights<Isa, Format>;
    constexpr int groups_per_block = Format.get_groups_per_block();
    constexpr int header_bytes = Format.get_header_bytes() * Isa::rows_per_panel;
    constexpr int factor_bytes = Format.get_factor_bytes() * Isa::rows_per_panel;
    constexpr int stream_count = Format.count_code_streams();
    constexpr int code_bytes = 4 * Format.bits / stream_count * Isa::rows_per_panel;  // per group and stream
    const CodeBytes table = load<CodeBytes>(codebook.codes) + uint8_t{Weights::zero_point};
    const auto* x = static_cast<const typename Weights::Input*>(args.input);
    const int row_count = Rows > 0 ? Rows : args.row_count;
    const ptrdiff_t tile_scale_bytes = args.tile_scale_bytes;
    const ptrdiff_t tile_code_bytes = args.tile_code_bytes;
    for (int groups_left = args.group_count; groups_left > 0; groups_left -= groups_per_block) {
        const std::byte* const header = panel.scales;
        for (int tile = 0; tile < Width / 2; ++tile)
            prefetch_ahead<Isa, header_bytes + groups_per_block * factor_bytes>(header + tile * tile_scale_bytes);
        panel.scales += header_bytes;
#pragma GCC unroll 1
        for (int g = 0; g < groups_per_block;
             ++g, x += row_count, panel.scales += factor_bytes, panel.codes += code_bytes) {
            Weights weights[Width];
#pragma GCC unroll 2
            for (int tile = 0; tile < Width / 2; ++tile) {
                const ptrdiff_t scale_offset = tile * tile_scale_bytes;
                const Panel group{panel.scales + scale_offset, panel.codes + tile * tile_code_bytes,
                                  panel.stream_stride};
#pragma GCC unroll 8
                for (int stream = 0; stream < stream_count; ++stream)
                    prefetch_ahead<Isa, code_bytes>(group.codes + stream * group.stream_stride);
                weights[2 * tile] = {header + scale_offset, group, 0, table};
                weights[2 * tile + 1] = {header + scale_offset, group, Isa::lane_count, table};
            }
            if constexpr (Rows > 0) {
                accumulate_tile<Isa, Rows>(weights, weights, x, sums);
            } else if constexpr (Format.bits == 16) {
                accumulate_rows<Isa>(weights, weights, x, row_count, sums);
            } else {
                UnpackedCodes<Weights> codes[Width];
#pragma GCC unroll 16
                for (int step = 0; step < Weights::step_count; ++step) {
#pragma GCC unroll 4
                    for (int v = 0; v < Width; ++v) codes[v][step] = weights[v].load_codes(step);
                }
                accumulate_rows<Isa>(weights, codes, x, row_count, sums);
            }
        }
    }
    return panel;
}

template <typename Isa, BlockType Type>
void multiply_quantized(const MatmulArgs& args) {
    using Float = typename Isa::Float;
    constexpr PackedFormat packing = get_packed_format(Type);
    using Weights = GroupWeights<Isa, packing>;
    static constexpr Codebook codebook = find_codebook(Type).value_or(Codebook{});
    constexpr size_t scale_bytes = packing.get_row_scale_bytes() * Isa::rows_per_panel;
    auto multiply = multiply_quantized_panel<Isa, packing, 0>;
    if (args.row_count <= Weights::tile_rows) {
        dispatch_constant<Weights::tile_rows>(
            args.row_count, [&](auto count) { multiply = multiply_quantized_panel<Isa, packing, count.value>; });
    }
    if constexpr (Weights::paired_tile_rows > 0) {
        static_assert(Isa::rows_per_panel == output_tile_size);
        if (args.tile_count == 2) multiply = multiply_quantized_panel<Isa, packing, 0, 4>;
    }
    for (int tile = 0; tile < args.tile_count; ++tile)
        __builtin_memset(args.sums + tile * tile_sum_count, 0, sizeof(float) * output_tile_size * args.row_count);
    Panel panel = args.weights;
    for (int first_output = 0; first_output < output_tile_size; first_output += Isa::rows_per_panel) {
        const std::byte* const scales = panel.scales;
        panel.scales += scale_bytes;
        panel = multiply(panel, args, args.sums + first_output, codebook);
        if constexpr (scale_bytes == 0 && codebook.unit == 1) continue;
        for (int v = 0; v < 2 * args.tile_count; ++v) {
            const int output = v % 2 * Isa::lane_count;
            const std::byte* const source = scales + v / 2 * args.tile_scale_bytes + sizeof(float) * output;
            const Float scale = scale_bytes > 0 ? load<Float>(source) : splat<Isa>(codebook.unit);
            for (int row = 0; row < args.row_count; ++row) {
                float* const out = args.sums + v / 2 * tile_sum_count + row * output_tile_size + first_output + output;
                store(out, load<Float>(out) * scale);
            }
        }
    }
}

}  // namespace runnel::cpu
