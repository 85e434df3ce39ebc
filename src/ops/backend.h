#pragma once

#include <initializer_list>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "base/token.h"
#include "formats/tensor.h"
#include "ops/capabilities.h"
#include "ops/kv_layout.h"
#include "ops/rows.h"
#include "ops/sampling/batch_sampler.h"
#include "ops/weights.h"

namespace runnel {

/// The rows of a batch that hold consecutive positions of one sequence. A batch's slices are contiguous from row 0.
struct SequenceSlice {
    int first_row = 0;
    int row_count = 0;
    int position = 0;                        ///< sequence position of first_row
    int cached_token_count = 0;              ///< positions below this are already in the KV cache and are not rewritten
    std::byte* const* page_table = nullptr;  ///< host array of pointers to device pages
    float* conv_state = nullptr;             ///< recent inputs of the convolution layers
    /// Host array with one scale per LoRA adapter of the model; empty if no adapter applies.
    std::span<const float> adapter_scales = {};
    int attended_token_count = 0;  ///< if not 0, limits attention to earlier positions (all of them if not causal)
    int output_count = 0;          ///< Decoder::forward returns this many of the last rows
};

/// The activations of a matmul, with an optional RMS norm that is applied first.
struct MatmulInput {
    MatmulInput(ConstRows x) : rows(x) {}
    MatmulInput(Rows x) : rows(x) {}
    MatmulInput(ConstRows x, const RmsNorm& input_norm) : rows(x), norm(&input_norm) {}

    ConstRows rows;
    const RmsNorm* norm = nullptr;
};

/// Projected queries or keys, with the optional norm and RoPE to apply to each head. `rows` may be overwritten.
struct AttentionHeads {
    Rows rows;
    const RmsNorm* norm = nullptr;
    ConstRows angles = {};  ///< optional, from compute_rope_angles(); rotates the pairs (j, j + head size / 2)
};

struct Projection {
    const Matrix& matrix;
    Rows out;
    /// If not empty, only these output tiles are computed and the rest of `out` is unchanged.
    std::span<const int> output_tiles = {};
};

struct AttentionMask {
    bool is_causal = true;                              ///< if false, a row attends up to the end of its slice
    int window_size = std::numeric_limits<int>::max();  ///< a row attends to at most this many of the latest positions
};

constexpr AttentionMask causal_mask;
constexpr AttentionMask no_mask{.is_causal = false};

/// Consecutive rows of logits, each of which predicts the token after the one selected from the previous row.
struct DraftChain {
    int first_row = 0;
    int row_count = 0;
    TokenId previous_token = 0;  ///< the token before the one that first_row predicts
};

/// Parameters for selecting a draft token: the argmax of a row of logits plus the Markov head's bias.
struct DraftSelection {
    std::span<const int> output_tiles;  ///< the output tiles that hold valid logits
    int max_biased_tiles = 0;           ///< a backend may search only this many tiles, ranked by unbiased logit
    const MarkovHead* markov_head = nullptr;
    std::span<const TokenId> token_ids = {};  ///< on the device: the token of each logit; empty means its index
};

/// The device interface: the operations that models are built from. Only one thread may call a backend at a time. A
/// backend may defer work until a result is downloaded.
class Backend {
public:
    virtual ~Backend() = default;

    /// Returns the name of the instruction set or the GPU.
    virtual std::string get_name() const = 0;
    virtual Capabilities get_capabilities() const { return {}; }
    /// Enables batch invariance at every batch size, at a cost in speed.
    virtual void set_batch_invariant(bool /*enabled*/) {}
    /// Returns the device's memory read bandwidth in bytes per second.
    virtual double measure_bandwidth() = 0;

    /// Other models may share the pool. With a GPU, the pool only packs weights and samples tokens.
    ThreadPool& get_pool() const { return *pool_; }
    Memory& get_memory() const { return *memory_; }
    /// Returns `x` in host memory, valid until the next call. Waits for all operations, even if `x` is empty.
    virtual Rows download_rows(Rows x) = 0;
    /// Returns a sampler for logits in this backend's memory.
    virtual std::unique_ptr<BatchSampler> create_sampler(SamplingVocabulary vocabulary) {
        return std::make_unique<BatchSampler>(get_pool(), std::move(vocabulary));
    }

    /// `tensor` has shape [column_count, row_count] or [column_count, row_count, stack_size].
    Matrix load_matrix(const Tensor& tensor, std::span<const float> bias = {});
    /// Returns the type and dimensions that load_matrix() would return, without loading the weights.
    static Matrix describe_matrix(const Tensor& tensor);
    /// Returns the bytes that load_matrix() would allocate. Throws Error if the device does not support `shape`.
    virtual size_t compute_packed_bytes(const Matrix& shape) const = 0;
    /// Call after the last load_matrix(). A backend may then use free memory for converted copies of its matrices.
    virtual void finish_loading() {}
    /// Returns a device copy that lives as long as the backend, zero-padded to a multiple of constant_padding_bytes.
    template <typename Value>
    std::span<const Value> upload_constant(const std::vector<Value>& values) {
        return {reinterpret_cast<const Value*>(upload_constant_bytes(std::as_bytes(std::span(values)))), values.size()};
    }

    /// Loads an entry for Matrix::loras. `lora_a` is [inputs, rank] and `lora_b` is [rank, outputs]; the inputs of an
    /// embedding table are its rows. Throws Error if the backend does not support LoRA.
    virtual LoraWeights load_lora(const Tensor& lora_a, const Tensor& lora_b, float scale);
    /// Until the next call, embedding lookups and matmuls apply their matrix's LoRA weights to the rows of `slices`.
    virtual void set_lora_batch(std::span<const SequenceSlice> /*slices*/) {}

    /// out[i] = table[ids[i]]
    virtual void embed_tokens(const Matrix& table, std::span<const TokenId> ids, Rows out) = 0;
    /// Like embed_tokens(), with one ID per row in device memory.
    virtual void embed_device_tokens(const Matrix& table, const TokenId* ids, Rows out) {
        embed_tokens(table, {ids, static_cast<size_t>(out.row_count)}, out);
    }
    /// Computes out = matrix * x + bias for up to three projections.
    virtual void project(MatmulInput x, std::initializer_list<Projection> projections) = 0;
    virtual void add_projection(ConstRows x, const Matrix& matrix, Rows out) = 0;
    /// In add_feed_forward() and add_experts(), `out` may alias `x.rows`.
    virtual void add_feed_forward(MatmulInput x, const FeedForward& network, Rows out) = 0;
    virtual void add_experts(MatmulInput x, const Router& router, const FeedForward& experts, Rows out) = 0;

    /// `out` may alias `x`. If norm.weight is shorter than a row, each head is normalized separately.
    virtual void apply_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) = 0;
    virtual void add_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) = 0;
    virtual void apply_layer_norm(ConstRows x, const LayerNorm& norm, Rows out) = 0;
    /// Sets every value to zero. Unlike Memory::fill_zero(), does not interrupt a CUDA graph.
    virtual void clear_rows(Rows x) = 0;
    /// Copies `x` into the columns of `out` that start at `first_column`.
    virtual void copy_rows(ConstRows x, Rows out, int first_column) = 0;
    /// Requires destination_row <= source_row.
    virtual void move_rows(Rows x, int source_row, int row_count, int destination_row) = 0;

    /// out = C * conv(B * v), where [B | C | v] = conv.input * x. Stores B * v in each slice's conv_state.
    virtual void apply_gated_conv(MatmulInput x, const GatedConvolution& conv, std::span<const SequenceSlice> slices,
                                  Rows out) = 0;
    /// The 2D form of apply_gated_conv(). `gates` holds [B | C | v] for every patch of an image that is `grid_width`
    /// patches wide. `out` receives the results from `first_patch` on.
    virtual void apply_gated_conv2d(ConstRows gates, int grid_width, const Conv2dKernel& kernel, int first_patch,
                                    Rows out) = 0;

    /// Writes, for each row of `slices`, the cosines and then the sines of position * frequencies (a host array).
    virtual void compute_rope_angles(std::span<const SequenceSlice> slices, std::span<const float> frequencies,
                                     Rows out) = 0;
    virtual void store_kv(AttentionHeads keys, ConstRows values, const KvLayer& layer,
                          std::span<const SequenceSlice> slices) = 0;
    /// Returns how many values store_kv() has clamped to the F16 range so far. Waits for all operations.
    virtual int64_t count_clamped_values() = 0;
    virtual void compute_attention(AttentionHeads queries, const KvLayer& layer, std::span<const SequenceSlice> slices,
                                   AttentionMask mask, Rows out) = 0;
    /// Multiplies each head of `x` by the sigmoid of the matching column of `gates`.
    virtual void apply_head_gates(Rows x, ConstRows gates) = 0;

    /// Sets `drafts` to the tokens of all chains, in order. Adds the Markov bias to the `logits` that were searched.
    virtual void select_drafts(Rows logits, std::span<const DraftChain> chains, const DraftSelection& selection,
                               std::vector<TokenId>& drafts) = 0;

protected:
    Backend(std::unique_ptr<Memory> memory, int thread_count)
        : pool_(ThreadPool::get_shared(thread_count)), memory_(std::move(memory)) {}

    /// Repacks the tensor's weights into compute_packed_bytes(shape) bytes of device memory.
    virtual const std::byte* pack_matrix(const Tensor& tensor, const Matrix& shape) = 0;

    /// The padding lets kernels read norm weights and biases in full tiles without bounds checks.
    static constexpr size_t constant_padding_bytes = 512;

private:
    const std::byte* upload_constant_bytes(std::span<const std::byte> bytes);

    std::shared_ptr<ThreadPool> pool_;
    std::unique_ptr<Memory> memory_;
    std::vector<Buffer> constants_;
};

/// Returns the rotation of each RoPE pair in radians per position.
std::vector<float> compute_rope_frequencies(int pair_count, float theta);

}  // namespace runnel
