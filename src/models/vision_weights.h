#pragma once

#include <optional>
#include <vector>

#include "models/layer.h"

namespace runnel {

/// A vision tower and its projector. LFM2-VL uses SigLIP2: learned position embeddings and only attention layers.
/// LFM3-VL uses the layer types of a text model, with RoPE.
struct VisionWeights {
    int hidden_size = 0;
    int patch_size = 0;
    int merge_factor = 0;
    std::vector<float> pixel_mean;  ///< per RGB channel, for pixel values in [0, 1]
    std::vector<float> pixel_std;
    Matrix patch_embedding;  ///< columns are [channel][y][x]
    std::optional<RmsNorm> embedding_norm;
    int position_grid_size = 0;
    std::vector<float> position_embeddings;  ///< [y][x][hidden_size]; empty with RoPE
    /// Applied to the patch's row in the first half of a head's pairs, and to its column in the second. May be empty.
    std::vector<float> rope_frequencies;
    KvLayout kv_layout;  ///< holds one layer; all layers reuse the same pages
    std::vector<Layer> layers;
    LayerNorm final_norm;
    std::optional<LayerNorm> merged_norm;
    FeedForward projector;
    bool has_adapters = false;  ///< true if any matrix has LoRA weights

    int get_patches_per_group() const { return merge_factor * merge_factor; }
    int get_output_size() const { return projector.down.row_count; }
};

VisionWeights load_vision_weights(WeightLoader& loader);

}  // namespace runnel
