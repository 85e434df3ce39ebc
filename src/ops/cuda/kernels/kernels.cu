// The kernel entry points. nvcc compiles this file into a fatbin that is embedded in the program.

#include "ops/cuda/kernels/attention.h"
#include "ops/cuda/kernels/experts.h"
#include "ops/cuda/kernels/gemm.h"
#include "ops/cuda/kernels/prefill_attention.h"
#include "ops/cuda/kernels/rowwise.h"
#include "ops/cuda/kernels/sampling.h"

namespace runnel::cuda {

RUNNEL_KERNEL(gemm_8, run_gemm<8>)
RUNNEL_KERNEL(gemm_16, run_gemm<16>)
RUNNEL_KERNEL(convolve, convolve_rows)
RUNNEL_KERNEL(convolve_grid, convolve_patches)
RUNNEL_KERNEL(route, route_rows)
RUNNEL_KERNEL(combine_experts, combine_expert_outputs)
RUNNEL_KERNEL(store_kv, store_heads)
RUNNEL_KERNEL(attend_64, attend<64>)
RUNNEL_KERNEL(attend_128, attend<128>)
RUNNEL_KERNEL(prepare_queries, write_f16_query)
RUNNEL_KERNEL(attend_prefill_64, attend_prefill<64>)
RUNNEL_KERNEL(attend_prefill_128, attend_prefill<128>)
RUNNEL_KERNEL(gate_heads, gate_value)
RUNNEL_KERNEL(compute_rope_angles, write_angles)
RUNNEL_KERNEL(normalize, normalize_row)
RUNNEL_KERNEL(copy_rows, copy_values)
RUNNEL_KERNEL(move_rows, move_column)
RUNNEL_KERNEL(add_bias, add_bias_value)
RUNNEL_KERNEL(dequantize_rows, dequantize_fragment)
RUNNEL_KERNEL(convert_to_f16, convert_row_to_f16)
RUNNEL_KERNEL(find_argmax, reduce_argmax)
RUNNEL_KERNEL(sample, sample_row)

}  // namespace runnel::cuda
