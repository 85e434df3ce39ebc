#pragma once

#include "ops/cpu/kernels.h"
#include "ops/cpu/kernels/attention.h"
#include "ops/cpu/kernels/elementwise.h"
#include "ops/cpu/kernels/float_matmul.h"
#include "ops/cpu/kernels/lora.h"
#include "ops/cpu/kernels/quantization.h"
#include "ops/cpu/kernels/quantized_matmul.h"
#include "ops/cpu/kernels/sampling.h"

namespace runnel::cpu {

template <typename Isa, BlockType Type, BlockType... Others>
MatmulKernel find_matmul_kernel(BlockType type) {
    if (type == Type) {
        constexpr PackedFormat packing = get_packed_format(Type);
        if constexpr (Type == BlockType::F32 || (packing.bits == 16 && !Isa::has_fast_int16)) {
            return {InputFormat::Float32, multiply_floats<Isa, Type>};
        } else {
            using Weights = GroupWeights<Isa, packing>;
            return {Weights::uses_int16 ? InputFormat::Int16 : InputFormat::Int8, multiply_quantized<Isa, Type>,
                    Weights::paired_tile_rows > 0 ? 2 : 1};
        }
    }
    if constexpr (sizeof...(Others) > 0) return find_matmul_kernel<Isa, Others...>(type);
    return {};
}

template <typename Isa>
constexpr Kernels make_kernels() {
    using enum BlockType;
    return {.name = Isa::name,
            .rows_per_panel = Isa::rows_per_panel,
            .l2_budget_bytes = Isa::l2_budget_bytes,
            .get_matmul_kernel = find_matmul_kernel<Isa, F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K,
                                                    Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS,
                                                    IQ2_XXS, IQ1_M, IQ1_S, TQ2_0, TQ1_0, Q2_0, Q1_0>,
            .pack_input = pack_input<Isa>,
            .quantize_row_int16 = quantize_row_int16<Isa>,
            .apply_swiglu = apply_swiglu<Isa>,
            .apply_gelu_tanh = apply_gelu_tanh<Isa>,
            .attend_tile = TileAttention<Isa>::attend_tile,
            .attend_split = TileAttention<Isa>::attend_split,
            .merge_splits = TileAttention<Isa>::merge_splits,
            .shrink_lora = shrink_lora<Isa>,
            .expand_lora = expand_lora<Isa>,
            .stream_bytes = stream_bytes<Isa>,
            .sampling = RowPasses<Isa>::make_table()};
}

}  // namespace runnel::cpu
