#pragma once

#include <algorithm>
#include <array>
#include <functional>

#include "base/arena.h"
#include "base/arithmetic.h"
#include "ops/backend.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/lora_batch.h"
#include "ops/cpu/packed_rows.h"
#include "ops/cpu/split_attention.h"

namespace runnel {

/// One expert that the router selected for a row.
struct ExpertRoute {
    int expert;
    float weight;
    int sorted_row = 0;  ///< the row's index after rows are grouped by expert
};

/// The CPU implementation of Backend. Results are bit-identical for every thread count.
class CpuBackend final : public Backend {
public:
    CpuBackend(int thread_count, const cpu::Kernels& kernels);

    std::string get_name() const override { return std::string(kernels_.name); }
    double measure_bandwidth() override;
    Rows download_rows(Rows x) override { return x; }
    size_t compute_packed_bytes(const Matrix& shape) const override { return compute_max_packed_bytes(shape); }
    /// Returns the maximum over all instruction sets, which differ by a few bytes per row.
    static size_t compute_max_packed_bytes(const Matrix& shape);
    LoraWeights load_lora(const Tensor& lora_a, const Tensor& lora_b, float scale) override {
        return cpu::pack_lora(weight_arena_, lora_a, lora_b, scale);
    }
    void set_lora_batch(std::span<const SequenceSlice> slices) override { lora_batch_.set_slices(slices); }

    /// Receives the input `x` of `matrices` before their matmul; all but the first matrix may be null. For expert
    /// stacks, runs once per `stack_index` that has rows. May use the thread pool, but must not call the backend.
    using InputObserver = std::function<void(std::span<const Matrix* const> matrices, int stack_index, ConstRows x)>;
    void set_input_observer(InputObserver observer) { observer_ = std::move(observer); }

    void embed_tokens(const Matrix& table, std::span<const TokenId> ids, Rows out) override;
    void project(MatmulInput x, std::initializer_list<Projection> projections) override;
    void add_projection(ConstRows x, const Matrix& matrix, Rows out) override;
    void add_feed_forward(MatmulInput x, const FeedForward& network, Rows out) override;
    void add_experts(MatmulInput x, const Router& router, const FeedForward& experts, Rows out) override;
    void apply_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) override;
    void add_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) override;
    void apply_layer_norm(ConstRows x, const LayerNorm& norm, Rows out) override;
    void clear_rows(Rows x) override { std::fill_n(x.data, x.size(), 0.0F); }
    void copy_rows(ConstRows x, Rows out, int first_column) override;
    void move_rows(Rows x, int source_row, int row_count, int destination_row) override;
    void apply_gated_conv(MatmulInput x, const GatedConvolution& conv, std::span<const SequenceSlice> slices,
                          Rows out) override;
    void apply_gated_conv2d(ConstRows gates, int grid_width, const Conv2dKernel& kernel, int first_patch,
                            Rows out) override;
    void compute_rope_angles(std::span<const SequenceSlice> slices, std::span<const float> frequencies,
                             Rows out) override;
    void store_kv(AttentionHeads keys, ConstRows values, const KvLayer& layer,
                  std::span<const SequenceSlice> slices) override;
    int64_t count_clamped_values() override { return clamped_value_count_; }
    void compute_attention(AttentionHeads queries, const KvLayer& layer, std::span<const SequenceSlice> slices,
                           AttentionMask mask, Rows out) override;
    void apply_head_gates(Rows x, ConstRows gates) override;
    void select_drafts(Rows logits, std::span<const DraftChain> chains, const DraftSelection& selection,
                       std::vector<TokenId>& drafts) override;

private:
    using Blocks = std::span<const cpu::RowBlock>;
    using Matrices = std::span<const Matrix* const>;
    using TileSums = std::array<float, size_t{2} * cpu::tile_sum_count>;  // laid out as MatmulArgs::sums

    /// One or two consecutive output tiles.
    struct TileRange {
        int first;
        int count = 1;
    };

    const std::byte* pack_matrix(const Tensor& tensor, const Matrix& shape) override;
    cpu::PackedShape get_packed_shape(const Matrix& matrix) const;

    template <typename Body>
    void for_each_row(int row_count, int cost_per_row, const Body& body);
    template <typename Body>
    void for_each_task(Blocks blocks, int task_count, const Body& body);
    template <typename Body>
    void for_each_tile_range(Blocks blocks, const Matrix& matrix, const Body& body);
    int count_tiles_per_task(const Matrix& matrix, Blocks blocks) const;

    ConstRows apply_input_norm(MatmulInput x);
    std::span<const int> select_top_tiles(std::span<const float> logits, const DraftSelection& selection);
    TokenId select_draft(std::span<float> logits, TokenId previous_token, const DraftSelection& selection);

    /// The result is valid until the next call.
    Blocks partition_rows(int row_count, const Matrix& widest_matrix);
    cpu::InputFormat get_input_format(const Matrix& matrix) const {
        return kernels_.get_matmul_kernel(matrix.type).input_format;
    }
    cpu::PackedRows& get_packed_input(const Matrix& matrix) {
        return packed_inputs_[static_cast<int>(get_input_format(matrix))];
    }
    /// Fills get_packed_input() for each non-null matrix and applies lora_a. Packed row i is x[source_rows[i]], or x[i]
    /// if `source_rows` is empty.
    void prepare_input(MatmulInput x, std::span<const int> source_rows, Blocks blocks, Matrices matrices);
    void notify_observer(ConstRows x, std::span<const int> source_rows, Blocks blocks, Matrices matrices);
    void compute_tiles(const Matrix& matrix, TileRange tiles, const cpu::PackedRows& input, const cpu::RowBlock& block,
                       TileSums& sums) const;
    void write_tiles(const Matrix& matrix, TileRange tiles, const cpu::PackedRows& input, const cpu::RowBlock& block,
                     Rows out, bool accumulate) const;
    void write_matmul(const Matrix& matrix, const cpu::PackedRows& input, Blocks blocks, Rows out, bool accumulate);
    void add_embedding_lora(const Matrix& table, std::span<const TokenId> ids, Rows out);
    void run_feed_forward(MatmulInput x, std::span<const int> source_rows, Blocks blocks, const FeedForward& network,
                          Rows out, bool accumulate);

    const cpu::Kernels& kernels_;
    Arena weight_arena_;
    std::atomic<int64_t> clamped_value_count_ = 0;
    std::vector<cpu::RowBlock> blocks_;
    std::array<cpu::PackedRows, cpu::input_format_count> packed_inputs_{
        {{kernels_, get_memory()}, {kernels_, get_memory()}, {kernels_, get_memory()}}};
    cpu::PackedRows packed_hidden_{kernels_, get_memory()};
    std::vector<cpu::AttentionTile> attention_tiles_;
    cpu::SplitAttention attention_{kernels_, get_pool(), get_memory()};
    cpu::LoraBatch lora_batch_{kernels_, get_pool(), get_memory()};
    InputObserver observer_;
    RowBuffer observed_rows_{get_memory()};
    RowBuffer unpacked_hidden_{get_memory()};  ///< read only by LoRA and the observer
    RowBuffer normalized_{get_memory()};
    RowBuffer gates_{get_memory()};
    RowBuffer router_scores_{get_memory()};
    Scratch<ExpertRoute> routes_{get_memory()};
    Scratch<int> source_rows_{get_memory()};
    std::vector<int> next_rows_;  ///< the next sorted_row of each expert
    RowBuffer expert_outputs_{get_memory()};
    std::vector<std::pair<float, int>> ranked_tiles_;  ///< (negated maximum logit, output tile)
    std::vector<int> top_tiles_;
    RowBuffer markov_input_{get_memory()};
    RowBuffer markov_bias_{get_memory()};
};

/// Calls body(row) for each row, in parallel if the total cost, in values processed, exceeds one task.
template <typename Body>
void CpuBackend::for_each_row(int row_count, int cost_per_row, const Body& body) {
    constexpr int cost_per_task = 16384;
    const int rows_per_task = cost_per_task / cost_per_row + 1;
    get_pool().parallel_for(ceil_div(row_count, rows_per_task), [&](int task, int /*thread*/) {
        for (int row = task * rows_per_task; row < row_count && row < (task + 1) * rows_per_task; ++row) body(row);
    });
}

}  // namespace runnel
