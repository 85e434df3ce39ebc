#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/token.h"
#include "models/layer_runner.h"
#include "models/retrieval_settings.h"

namespace runnel {

/// The weights of an `lfm2`, `lfm2moe`, `lfm3` or `llama` model. A `llama` model has only attention layers.
struct DecoderWeights {
    int trained_context_length = 0;
    bool needs_bos = false;  ///< LFM models degrade without BOS, regardless of their metadata
    Matrix embedding;
    std::vector<Layer> layers;
    RmsNorm final_norm;
    Matrix head;
    TextModelKind kind = TextModelKind::Generator;
    /// Used only if `kind` is not Generator, in which case an Encoder runs the model:
    RetrievalSettings retrieval;
    std::optional<Matrix> projection;  ///< applied after the final norm and pooling

    int get_vocab_size() const { return embedding.row_count; }
    int get_hidden_size() const { return embedding.column_count; }
    int get_layer_count() const { return static_cast<int>(layers.size()); }
    /// Returns the bytes of weights that are read to decode one token.
    int64_t compute_active_bytes(const Backend& backend) const;
};

DecoderWeights load_decoder(WeightLoader& loader, CacheLayout& cache);

/// Returns whether `a` and `b` lay out their KV cache and convolution state identically, given equal cache types.
bool has_same_cache_layout(const DecoderWeights& a, const DecoderWeights& b);

/// Embeddings in device memory that replace the token embeddings of a batch from `first_row` on.
struct InputEmbeddings {
    int first_row = 0;
    ConstRows values;
};

/// The input of a forward pass. Each slice is a prefill chunk, one decode token, or a token and its draft tokens. New
/// pages must be zeroed, and so must the convolution state at position 0.
struct ForwardBatch {
    std::vector<TokenId> tokens;             ///< one per row
    const TokenId* device_tokens = nullptr;  ///< if set, replaces the values of `tokens`
    std::vector<InputEmbeddings> embeddings;
    std::vector<SequenceSlice> slices;

    /// Appends `new_tokens`, and `slice` for all rows that the earlier slices do not cover.
    void add_slice(std::span<const TokenId> new_tokens, SequenceSlice slice);
    void clear();
};

class Decoder {
public:
    /// Each forward pass also saves the input hidden states of `aux_layers`, at every position.
    Decoder(Backend& backend, DecoderWeights weights, std::vector<int> aux_layers = {});

    int get_vocab_size() const { return weights_.get_vocab_size(); }

    /// Returns the last layer's output rows for each slice, in order. On the device; valid until the next pass.
    Rows forward(const ForwardBatch& batch);
    /// These two take rows from forward(), and share one result buffer. Only compute_device_logits leaves its result on
    /// the device. The head's LoRA weights apply to the rows of `lora_slices`.
    Rows compute_logits(Rows states, std::span<const SequenceSlice> lora_slices = {}) {
        return backend_.download_rows(compute_device_logits(states, lora_slices));
    }
    Rows compute_device_logits(Rows states, std::span<const SequenceSlice> lora_slices);

    /// Returns the hidden states that the last forward pass saved, on the device.
    ConstRows get_aux_hidden_states() const { return aux_states_; }

private:
    Rows embed_inputs(const ForwardBatch& batch);
    void save_aux_hidden_states(int layer, ConstRows hidden);
    Rows keep_last_rows(Rows hidden, int lookback);

    Backend& backend_;
    DecoderWeights weights_;
    std::vector<int> aux_layers_;
    /// Layers from this one on must be batch-invariant: a drafter's aux_layers can move tail_layer_, which changes
    /// their batch size but must not change the output.
    int last_attention_layer_ = 0;
    /// From this layer's mixer on, only the output rows and the tail_lookback_ rows before them are computed.
    int tail_layer_ = 0;
    int tail_lookback_ = 0;
    LayerRunner runner_{backend_};
    std::vector<SequenceSlice> kept_slices_;
    Rows aux_states_;
    RowBuffer residual_{backend_.get_memory()};
    RowBuffer aux_buffer_{backend_.get_memory()};
    RowBuffer output_buffer_{backend_.get_memory()};
};

}  // namespace runnel
