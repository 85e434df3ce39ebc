#pragma once

#include <optional>

#include "base/arithmetic.h"
#include "ops/cuda/attention_metadata.h"
#include "ops/cuda/blas.h"
#include "ops/cuda/stream.h"
#include "ops/cuda/weight_store.h"
#include "ops/gpu.h"

namespace runnel::cuda {

/// The backend for NVIDIA GPUs. Operations only append launches to the stream; a download executes them.
class CudaBackend final : public Backend {
public:
    explicit CudaBackend(const GpuOptions& options);

    std::string get_name() const override { return stream_.get_device().get_name(); }
    Capabilities get_capabilities() const override;
    void set_batch_invariant(bool enabled) override { is_batch_invariant_ = enabled; }
    double measure_bandwidth() override;
    Rows download_rows(Rows x) override;
    std::unique_ptr<BatchSampler> create_sampler(SamplingVocabulary vocabulary) override;
    size_t compute_packed_bytes(const Matrix& shape) const override;
    void finish_loading() override;

    void embed_tokens(const Matrix& table, std::span<const TokenId> ids, Rows out) override {
        dequantize(table, stream_.stage_table(ids), out);
    }
    void embed_device_tokens(const Matrix& table, const TokenId* ids, Rows out) override {
        dequantize(table, ids, out);
    }
    void project(MatmulInput x, std::initializer_list<Projection> projections) override;
    void add_projection(ConstRows x, const Matrix& matrix, Rows out) override;
    void add_feed_forward(MatmulInput x, const FeedForward& network, Rows out) override;
    void add_experts(MatmulInput x, const Router& router, const FeedForward& experts, Rows out) override;
    void apply_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) override;
    void add_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) override;
    void apply_layer_norm(ConstRows x, const LayerNorm& norm, Rows out) override;
    void clear_rows(Rows x) override;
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
    int64_t count_clamped_values() override;
    void compute_attention(AttentionHeads queries, const KvLayer& layer, std::span<const SequenceSlice> slices,
                           AttentionMask mask, Rows out) override;
    void apply_head_gates(Rows x, ConstRows gates) override;
    void select_drafts(Rows logits, std::span<const DraftChain> chains, const DraftSelection& selection,
                       std::vector<TokenId>& drafts) override;

private:
    static constexpr int max_rows_without_blas = 64;
    static_assert(constant_padding_bytes % (sizeof(float) * columns_per_step) == 0);
    static_assert(output_tile_size == 2 * weight_tile_rows);

    struct ExpertRouting {
        const RouteGroup* groups;
        int group_count;
        int row_count;  ///< rows in the batch
        int routes_per_input;
    };

    const std::byte* pack_matrix(const Tensor& tensor, const Matrix& shape) override {
        return weights_.add(tensor, shape, get_pool());
    }
    void dequantize(const Matrix& table, const int32_t* ids, Rows out);

    template <typename Arguments>
    void launch_threads(const Kernel<Arguments>& kernel, int64_t thread_count, const Arguments& args) {
        stream_.launch(kernel, ceil_div<int64_t>(thread_count, kernel.thread_count), args);
    }

    GemmArgs make_gemm_args(MatmulInput x, std::span<const Projection> projections, Epilogue epilogue);
    void launch_gemm(GemmArgs gemm, const ExpertRouting* routing = nullptr);
    void launch_ffn(MatmulInput x, const FeedForward& network, Rows out, const ExpertRouting* routing);

    /// Splits the slices that have min_rows to max_rows rows into tiles of rows_per_tile rows, and stages the tiles.
    std::span<const RowTile> stage_tiles(std::span<const SequenceSlice> slices, int min_rows, int max_rows,
                                         int rows_per_tile);
    void attend_batch_invariant(AttendArgs args, std::span<const SequenceSlice> slices, int head_capacity,
                                int max_rows);
    void attend_prefill_f16(AttendArgs args, std::span<const SequenceSlice> slices, int head_capacity);

    bool can_use_f16_activations(int row_count) const {
        return !is_batch_invariant_ && row_count > get_capabilities().max_invariant_rows;
    }
    bool can_use_blas(std::span<const Projection> projections) const;
    void launch_blas_gemm(ConvertArgs input, std::span<const Projection> projections, Epilogue epilogue);

    Stream& stream_;
    std::optional<Blas> blas_;
    bool is_batch_invariant_ = false;
    AttentionMetadata metadata_{stream_};
    WeightStore weights_{stream_};
    std::vector<RowTile> row_tiles_;
    Buffer split_counters_;
    Buffer device_clamped_count_ = Buffer::make_zeroed(stream_, sizeof(int));
    int64_t clamped_count_ = 0;
    RowBuffer padded_{stream_};
    RowBuffer hidden_{stream_};
    RowBuffer gates_{stream_};
    RowBuffer partials_{stream_};
    RowBuffer markov_input_{stream_};
    RowBuffer router_scores_{stream_};
    RowBuffer route_weights_{stream_};
    RowBuffer expert_outputs_{stream_};
    Scratch<int> route_choices_{stream_};
    Scratch<RouteGroup> route_groups_{stream_};
    Scratch<uint16_t> f16_activations_{stream_};
};

}  // namespace runnel::cuda
