#pragma once

// The two LoRA matmuls: F16 weights times float activations. They do not use panels, which would pad a rank of 16 to 32
// and double the bytes read during decode.

#include "ops/cpu/kernels.h"
#include "ops/cpu/kernels/vectors.h"
#include "ops/cpu/packing.h"

namespace runnel::cpu {

/// The number of activation rows that reuse each weight load.
constexpr int lora_tile_rows = 2;

template <typename Isa, int Rows>
RUNNEL_INLINE void shrink_group(const uint16_t* weights, const float* x, size_t stride,
                                typename Isa::Float (&sums)[Rows][rank_block_size]) {
#pragma GCC unroll 4
    for (int k = 0; k < rank_block_size; ++k) prefetch(weights + k * group_size, prefetch_distance);
#pragma GCC unroll 4
    for (int i = 0; i < group_size; i += Isa::lane_count) {
#pragma GCC unroll 4
        for (int k = 0; k < rank_block_size; ++k) {
            const auto weight = Isa::load_f16(weights + k * group_size + i);
#pragma GCC unroll 2
            for (int r = 0; r < Rows; ++r)
                sums[r][k] = Isa::fma(weight, load<typename Isa::Float>(x + r * stride + i), sums[r][k]);
        }
    }
}

template <typename Isa, int Rows>
void shrink_tile(const LoraShrinkArgs& args, int first_row) {
    const size_t column_count = args.column_count;
    const float* const x = args.input + first_row * column_count;
    typename Isa::Float sums[Rows][rank_block_size] = {};
    size_t column = 0;
    for (; column + group_size <= column_count; column += group_size)
        shrink_group<Isa>(args.weights + column * rank_block_size, x + column, column_count, sums);
    if (column < column_count) {
        float padded[Rows * group_size] = {};
        for (int r = 0; r < Rows; ++r)
            __builtin_memcpy(padded + r * group_size, x + r * column_count + column,
                             (column_count - column) * sizeof(float));
        shrink_group<Isa>(args.weights + column * rank_block_size, padded, group_size, sums);
    }
#pragma GCC unroll 2
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (int k = 0; k < rank_block_size; ++k)
            args.reduced[(first_row + r) * args.rank + k] = args.scale * reduce_sum<Isa>(sums[r][k]);
    }
}

template <typename Isa>
void shrink_lora(const LoraShrinkArgs& args) {
    for (int first_row = 0; first_row < args.row_count; first_row += lora_tile_rows) {
        dispatch_constant<lora_tile_rows>(args.row_count - first_row,
                                          [&](auto count) { shrink_tile<Isa, count.value>(args, first_row); });
    }
}

template <typename Isa, int Rows>
void expand_tile(const LoraExpandArgs& args, int first_row) {
    using Float = typename Isa::Float;
    constexpr int vector_count = output_tile_size / Isa::lane_count;
    const float* const reduced = args.reduced + first_row * args.rank;
    Float sums[Rows][vector_count] = {};
    for (int k = 0; k < args.rank; ++k) {
        prefetch(args.weights + k * output_tile_size, prefetch_distance);
#pragma GCC unroll 8
        for (int v = 0; v < vector_count; ++v) {
            const Float weight = Isa::load_f16(args.weights + k * output_tile_size + v * Isa::lane_count);
#pragma GCC unroll 2
            for (int r = 0; r < Rows; ++r)
                sums[r][v] = Isa::fma(weight, splat<Isa>(reduced[r * args.rank + k]), sums[r][v]);
        }
    }
#pragma GCC unroll 2
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < vector_count; ++v) {
            float* const out = args.sums + (first_row + r) * output_tile_size + v * Isa::lane_count;
            store(out, load<Float>(out) + sums[r][v]);
        }
    }
}

template <typename Isa>
void expand_lora(const LoraExpandArgs& args) {
    for (int first_row = 0; first_row < args.row_count; first_row += lora_tile_rows) {
        dispatch_constant<lora_tile_rows>(args.row_count - first_row,
                                          [&](auto count) { expand_tile<Isa, count.value>(args, first_row); });
    }
}

}  // namespace runnel::cpu
