#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "formats/block_types.h"
#include "ops/cpu/packing.h"
#include "ops/cpu/sampling_kernels.h"
#include "ops/kv_layout.h"

namespace runnel::cpu {

constexpr int max_block_rows = 96;
constexpr int tile_sum_count = max_block_rows * output_tile_size;

/// Arguments for multiplying consecutive output tiles of weights by a block of activation rows.
struct MatmulArgs {
    Panel weights;      ///< the first panel of the tile
    const void* input;  ///< [group][row], in the kernel's InputFormat
    int group_count;
    int row_count;
    float* sums;  ///< [tile][max_block_rows][32], overwritten
    int tile_count = 1;
    ptrdiff_t tile_scale_bytes = 0;  ///< the distances between the tiles in `weights`
    ptrdiff_t tile_code_bytes = 0;
};

struct MatmulKernel {
    InputFormat input_format;
    void (*multiply)(const MatmulArgs&);  ///< null if the type is not supported for matrices
    int max_tile_count = 1;
};

/// A LoRA rank is padded to a multiple of this value.
constexpr int rank_block_size = 4;

/// Arguments for multiplying rank_block_size rows of lora_a by activation rows.
struct LoraShrinkArgs {
    const uint16_t* weights;  ///< F16, [group][rank_block_size][32]
    const float* input;       ///< [row][column]
    int row_count;
    int column_count;
    int rank;
    float scale;
    float* reduced;  ///< [row][rank]; rank_block_size values per row are written
};

/// Arguments for multiplying one output tile of lora_b by the result of shrink_lora.
struct LoraExpandArgs {
    const uint16_t* weights;  ///< F16, [rank][32]
    const float* reduced;     ///< [row][rank]
    int row_count;
    int rank;
    float* sums;  ///< [row][32], accumulated into
};

constexpr int max_attention_queries = 48;

/// Each split of this many positions, aligned to position 0, has its own softmax, and splits are merged in order. The
/// result is therefore the same whether one thread or several process a query's keys.
constexpr int keys_per_split = 512;

/// One query's attention result over a subset of its keys.
struct PartialAttention {
    alignas(64) float output[max_head_size];  ///< not yet divided by weight_sum
    float max_score;                          ///< softmax weights are exp(score - max_score)
    float weight_sum;
};

/// Attention for `row_count` consecutive positions and `head_count` query heads that share one KV head.
struct AttentionTile {
    const float* queries;  ///< [row][head][head_size], with rows `stride` floats apart
    float* out;            ///< same layout as `queries`
    int stride;
    int row_count;
    int head_count;         ///< row_count * head_count <= max_attention_queries
    int visible_key_count;  ///< keys visible to the first row
    bool is_causal;         ///< if true, each later row sees one more key
    int window_size;        ///< a row attends to at most this many of its latest visible keys
    std::byte* const* page_table;
    KvSlab keys;
    KvSlab values;
    int head_size;
    int first_split;  ///< the first split with a key that some row attends to
    int split_count;
};

/// The inner loops, compiled once per instruction set.
struct Kernels {
    std::string_view name;
    int rows_per_panel;
    int l2_budget_bytes;  ///< for a block of activation rows
    MatmulKernel (*get_matmul_kernel)(BlockType type);
    /// Converts `group_count` groups of 32 values to `format` and writes them `group_stride` groups apart.
    void (*pack_input)(InputFormat format, const float* values, int group_count, void* groups, int group_stride);
    /// Quantizes a row of F16 or BF16 weights in place, in get_int16_index() order, and returns the scale.
    float (*quantize_row_int16)(BlockType type, int16_t* row, int group_count);
    /// values = silu(gate) * values; `count` is a multiple of 32.
    void (*apply_swiglu)(float* values, const float* gate, int count);
    void (*apply_gelu_tanh)(float* values, int count);
    void (*attend_tile)(const AttentionTile&);
    /// The parallel form of attend_tile: attend_split for each split, then merge_splits. `partials` is [split][query].
    void (*attend_split)(const AttentionTile&, int split, PartialAttention* partials);
    void (*merge_splits)(const AttentionTile&, PartialAttention* partials);
    void (*shrink_lora)(const LoraShrinkArgs&);
    void (*expand_lora)(const LoraExpandArgs&);
    /// Reads `size` bytes (a multiple of 4096) in the access pattern of a matmul and returns a checksum.
    int (*stream_bytes)(const std::byte* bytes, size_t size);
    SamplingKernels sampling;
};

PackedShape make_packed_shape(const Kernels& kernels, BlockType type, int column_count, int64_t tile_count);

/// Returns the kernel sets that this processor supports, fastest first. The portable set is last.
std::vector<const Kernels*> list_supported_kernels();

/// Returns the set that RUNNEL_ISA names, or else the fastest that passes a self-test. Throws Error if none does.
const Kernels& select_kernels(const LogSink& log = discard_log);

}  // namespace runnel::cpu
