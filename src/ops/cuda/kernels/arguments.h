#pragma once

// Definitions shared by the host and the kernels: each kernel's name, block size and argument struct.

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "ops/kv_layout.h"
#include "ops/weights.h"

namespace runnel::cuda {

// The graph cache compares launches byte for byte, so argument structs must have no padding.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

constexpr int warp_size = 32;
constexpr int threads_per_block = 256;  ///< default for Kernel::thread_count

/// A GEMM block computes one weight tile. Each of its warps processes one step of columns at a time.
constexpr int weight_tile_rows = 16;
constexpr int columns_per_step = 128;
/// The maximum number of input rows that one GEMM block multiplies by its weight tile.
constexpr int rows_per_group = 16;
constexpr int max_parts = 3;
constexpr int max_experts = 1024;

/// An attention block has one query slot per (row, head) pair. Page p belongs to warp p % attention_warp_count of split
/// p / attention_warp_count % attention_split_count, so the summation order depends only on the position.
constexpr int attention_slot_count = 16;
constexpr int attention_warp_count = 4;
constexpr int attention_split_count = 16;
constexpr int attention_thread_count = attention_warp_count * warp_size;

/// Returns the number of (row, head) queries per prefill attention block, for heads of up to `head_size` values.
constexpr int get_prefill_query_count(int head_size) {
    return attention_warp_count * attention_slot_count * max_head_size / head_size;
}

/// The device memory layout of a matrix; see weight_layouts.h.
enum class PackedFormat : int32_t { F32, F16, Q4, Q8, Q4K, Q5K, Q6K, Other };

struct PackedMatrix {
    const std::byte* data;  ///< [expert][tile], zero-padded to full output tiles and steps
    const float* bias;
    PackedFormat format;
    int row_count;
    int step_count;
    int step_bytes;  ///< bytes in one step of one tile
    int stack_size;  ///< number of experts; 1 for a dense matrix
    float scale;     ///< a power of two that multiplies every weight

    constexpr size_t get_tile_bytes() const { return size_t{1} * step_count * step_bytes; }
    constexpr int count_tiles() const { return ceil_div(row_count, 2 * weight_tile_rows) * 2; }
    constexpr size_t get_total_bytes() const { return get_tile_bytes() * count_tiles() * stack_size; }
};

/// The position of one batch row, and the state of its SequenceSlice.
struct RowMetadata {
    std::byte* const* pages;
    float* conv_state;
    int position;
    int slice_start;  ///< the slice covers positions [slice_start, slice_end)
    int slice_end;
    int cached_length;
    int64_t attended_length;  ///< positions from this one on are always masked
};

struct GemmInput {
    const float* data;
    const float* norm_weight;  ///< RMS norm weight, or null for no norm
    int row_count;
    int column_count;
    int stride;  ///< for the GEMM kernel, zero-padded to a multiple of columns_per_step
    float epsilon;
};

struct GemmPart {
    PackedMatrix matrix;
    float* out;
    const int* output_tiles;  ///< indices of the output tiles to compute, or null for all
    int out_stride;
    int tile_count;  ///< weight tiles to compute
};

/// The operation fused after a GEMM. With SwiGlu (up and gate) and Convolve (B, C and v), a block computes the same
/// tile of every part. Otherwise each block computes one tile of one part.
enum class Epilogue : int32_t { Store, Add, SwiGlu, GeluTanh, Gelu, Convolve };

struct ConvolveArgs {
    const float* gates;  ///< [row][B | C | v]
    const float* weights;
    const RowMetadata* metadata;
    float* out;
    ConvRing ring;
    int kernel_size;
    int row_count;
};

struct ConvolveGridArgs {
    const float* gates;  ///< [patch][B | C | v]
    const float* weights;
    float* out;  ///< patch_count rows, starting at first_patch
    int first_patch;
    int patch_count;
    int grid_width;
    int grid_height;
    int kernel_size;
    int channel_count;
};

/// Routes of one expert. Route r is choice r % top_k of row r / top_k; -1 marks an unused entry.
struct RouteGroup {
    int expert;
    std::array<int, rows_per_group> routes;
};

struct GemmArgs {
    GemmInput x;
    std::array<GemmPart, max_parts> parts;
    ConvolveArgs convolution;
    const RouteGroup* route_groups;  ///< null unless the GEMM is for experts, with one output row per route
    int routes_per_input;            ///< route r reads input row r / routes_per_input
    int group_count;                 ///< row groups or route groups
    int part_count;
    Epilogue epilogue;
};

struct RouteArgs {
    const float* scores;  ///< [row][expert]
    const float* bias;
    float* weights;  ///< one per route
    int* choices;    ///< scratch: [route][expert, index in the expert's queue]
    RouteGroup* route_groups;
    int group_count;
    int row_count;
    int expert_count;
    int top_k;
    int normalizes_weights;
    float scale;
};

struct CombineArgs {
    const float* results;  ///< [route][column]
    const float* weights;
    float* out;
    int64_t value_count;  ///< elements of `out`
    int column_count;
    int top_k;
};

struct HeadsInput {
    const float* data;
    const float* norm_weight;  ///< RMS norm weight, or null for no norm
    const float* angles;       ///< RoPE cosines and sines, or null for no rotation
    int stride;
    float epsilon;
};

/// The layout of one layer in a KV cache page. The offsets are those of head 0, in bytes.
struct CacheLayer {
    size_t key_offset;
    size_t value_offset;
    size_t head_bytes;
    BlockType key_type;
    BlockType value_type;
    int head_count;
    int head_size;
};

struct StoreKvArgs {
    HeadsInput keys;
    HeadsInput values;
    CacheLayer cache;
    const RowMetadata* metadata;
    int64_t row_count;
    int* clamped_count;  ///< incremented for each value outside the F16 range
};

/// Consecutive rows of one slice that one attention block processes.
struct RowTile {
    int first_row;
    int row_count;
};

struct AttendArgs {
    HeadsInput queries;
    uint16_t* f16_queries;  ///< prefill only: [row][head][padded head size], normalized, rotated and scaled
    CacheLayer cache;
    const RowMetadata* metadata;
    const RowTile* tiles;
    float* out;
    /// Set if each split has its own block: the splits' results, and a zeroed counter per tile and head group.
    float* partials;
    unsigned* split_counters;
    int gqa_ratio;         ///< query heads per KV head
    int heads_per_tile;    ///< query heads per block, all of one KV head
    int head_group_count;  ///< blocks needed to cover all heads of a row
    int is_causal;
    int window;  ///< AttentionMask::window_size
    int row_count;
};

struct GateArgs {
    float* x;
    const float* gates;  ///< one for each head
    int64_t size;        ///< elements of `x`
    int64_t head_size;
};

struct AnglesArgs {
    std::array<float, max_head_size / 2> frequencies;
    const RowMetadata* metadata;
    float* out;
    int row_count;
    int pair_count;
};

struct NormArgs {
    const float* x;
    const float* weight;
    const float* bias;  ///< null for an RMS norm
    float* out;
    int size;
    float epsilon;
    int64_t accumulate;  ///< nonzero to add to `out` instead of overwriting it
};

struct CopyArgs {
    const float* source;
    float* destination;
    int row_count;
    int column_count;
    int padded_column_count;  ///< columns to write; columns from column_count on are set to zero
    int destination_stride;
};

struct MoveArgs {
    const float* source;
    float* destination;
    int row_count;
    int column_count;
};

struct BiasArgs {
    const float* bias;
    float* out;
    int row_count;
    int column_count;
};

/// The output is f16_out, with rows padded to full steps, or if that is null f32_out, with column_count columns.
struct DequantizeArgs {
    PackedMatrix matrix;
    const int32_t* ids;  ///< row indices, or null for the first row_count rows
    float* f32_out;
    uint16_t* f16_out;
    int row_count;
    int column_count;
};

/// Converts activations to F16, after the norm or activation function, and zero-pads each row to full steps.
struct ConvertArgs {
    GemmInput x;
    const float* gate;  ///< the SwiGLU gate, or null
    uint16_t* out;
    Epilogue activation;  ///< Store for no activation function
    int out_stride;
};

struct ArgmaxArgs {
    const float* logits;
    const int* output_tiles;
    const int32_t* tokens;  ///< the token of each logit, or null if it is the logit's index
    /// Must start at zero. Receives a sort key with the largest logit in the high word and its token in the low word.
    unsigned long long* best;
    int output_tile_count;
    int column_count;
};

#pragma GCC diagnostic pop

template <typename Args>
struct Kernel {
    using Arguments = Args;
    const char* name;
    int thread_count = threads_per_block;
    int min_blocks_per_sm = 0;  ///< sets the register limit that ptxas targets; 0 for no limit
};

namespace kernel {

constexpr Kernel<GemmArgs> gemm_8{"gemm_8"};
constexpr Kernel<GemmArgs> gemm_16{"gemm_16", 2 * threads_per_block};
constexpr Kernel<ConvolveArgs> convolve{"convolve"};
constexpr Kernel<ConvolveGridArgs> convolve_grid{"convolve_grid"};
constexpr Kernel<RouteArgs> route{"route", 1024};
constexpr Kernel<CombineArgs> combine_experts{"combine_experts"};
constexpr Kernel<StoreKvArgs> store_kv{"store_kv"};
constexpr Kernel<AttendArgs> attend_64{"attend_64", attention_thread_count, 2};
constexpr Kernel<AttendArgs> attend_128{"attend_128", attention_thread_count, 2};
constexpr Kernel<AttendArgs> prepare_queries{"prepare_queries"};
constexpr Kernel<AttendArgs> attend_prefill_64{"attend_prefill_64", attention_thread_count, 2};
constexpr Kernel<AttendArgs> attend_prefill_128{"attend_prefill_128", attention_thread_count, 2};
constexpr Kernel<GateArgs> gate_heads{"gate_heads"};
constexpr Kernel<AnglesArgs> compute_rope_angles{"compute_rope_angles"};
constexpr Kernel<NormArgs> normalize{"normalize"};
constexpr Kernel<CopyArgs> copy_rows{"copy_rows"};
constexpr Kernel<MoveArgs> move_rows{"move_rows"};
constexpr Kernel<BiasArgs> add_bias{"add_bias"};
constexpr Kernel<DequantizeArgs> dequantize_rows{"dequantize_rows"};
constexpr Kernel<ConvertArgs> convert_to_f16{"convert_to_f16"};
constexpr Kernel<ArgmaxArgs> find_argmax{"find_argmax"};

}  // namespace kernel
}  // namespace runnel::cuda
