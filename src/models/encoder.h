#pragma once

#include "formats/retrieval_keys.h"
#include "models/decoder.h"
#include "models/encoder_task.h"
#include "models/layer_caches.h"

namespace runnel {

struct EncoderInput {
    std::span<const TokenId> tokens;
    int padding_token_count = 0;  ///< trailing tokens that yield embeddings but are not attended to
    float* output = nullptr;      ///< host memory that receives one embedding per token, or one pooled embedding
};

/// Computes embeddings of complete sequences with a text model's layers. Only the residual stream persists between
/// layers, so forward passes can be interleaved layer by layer and share all other memory.
class Encoder {
public:
    Encoder(Backend& backend, DecoderWeights weights, Pooling pooling);

    /// Runs `inputs` as one ragged batch. A step runs one layer.
    EncoderTask encode_texts(std::vector<EncoderInput> inputs);

    /// Returns Backend::count_clamped_values() as of the latest finished batch.
    int64_t get_clamped_value_count() const { return clamped_value_count_; }
    /// Returns an upper bound on the memory that a forward pass needs per row.
    int64_t estimate_bytes_per_row() const;

private:
    Rows keep_first_rows(Rows hidden, std::vector<SequenceSlice>& slices);
    ConstRows pool_embeddings(Rows states);

    Backend& backend_;
    DecoderWeights weights_;
    Pooling pooling_;
    /// With Pooling::First, only the first kept_row_count_ rows of an input are computed from this layer's mixer on.
    std::optional<int> truncation_layer_;
    int kept_row_count_ = 1;
    int64_t clamped_value_count_ = 0;
    LayerRunner runner_{backend_};
    LayerCaches caches_{backend_.get_memory()};
    RowBuffer normalized_{backend_.get_memory()};
    RowBuffer projected_{backend_.get_memory()};
};

}  // namespace runnel
