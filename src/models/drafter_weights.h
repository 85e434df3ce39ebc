#pragma once

#include <optional>
#include <vector>

#include "base/token.h"
#include "models/decoder.h"

namespace runnel {

/// The weights of a DSpark drafter, or of a DFlash drafter if there is no Markov head.
struct DrafterWeights {
    int vocab_size = 0;          ///< of the target; 0 if the file omits it
    int target_layer_count = 0;  ///< 0 if the file omits it
    int block_size = 0;
    /// If true, the block's first slot, which holds the last accepted token, predicts the first draft token.
    bool samples_from_anchor = true;
    TokenId mask_token = 0;
    std::vector<int> aux_layers;  ///< target layers whose input hidden states form the context
    Matrix context_projection;
    RmsNorm context_norm;
    std::vector<Layer> layers;  ///< attention layers only
    RmsNorm final_norm;
    std::optional<Matrix> embedding;   ///< defaults to the target's
    std::optional<Matrix> head;        ///< defaults to the target's
    std::vector<TokenId> head_tokens;  ///< maps head rows to tokens if the vocabulary is reduced
    std::optional<MarkovHead> markov_head;
    std::vector<float> confidence_weights;  ///< [final hidden state | optional Markov input]; may be empty
    float confidence_bias = 0;

    int get_hidden_size() const { return context_projection.row_count; }
    int get_max_draft_tokens() const { return samples_from_anchor ? block_size : block_size - 1; }
};

DrafterWeights load_drafter(WeightLoader& loader, CacheLayout& cache);

/// Throws Error with the reason if the dimensions or token ids of `drafter` do not match `target`.
void check_drafter_compatibility(const DrafterWeights& drafter, const DecoderWeights& target);

}  // namespace runnel
