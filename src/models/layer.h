#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "models/conv_layout.h"
#include "models/weight_loader.h"

namespace runnel {

using Norm = std::variant<RmsNorm, LayerNorm>;

/// Grouped-query attention with RoPE.
struct Attention {
    Matrix query;
    Matrix key;
    Matrix value;
    Matrix output;
    std::optional<RmsNorm> query_norm;  ///< applied per head; absent in `llama` models
    std::optional<RmsNorm> key_norm;
    std::optional<Matrix> gate;           ///< one row per head; its sigmoid scales that head's output
    std::vector<float> rope_frequencies;  ///< one per pair of head dimensions; empty in a vision tower
    AttentionMask mask;
    KvLayer kv_layer;  ///< also holds the KV head count and head size
};

struct Convolution {
    GatedConvolution gated;
    Matrix output;
    /// Set if the convolution is not causal. A text is then processed as an image one patch high.
    std::optional<Conv2dKernel> centered_kernel;
};

/// One layer of a text model, drafter or vision tower. Holds all of its settings; there are no model-wide settings.
struct Layer {
    Norm mixer_norm;
    std::variant<Convolution, Attention> mixer;
    Norm feed_forward_norm;
    std::optional<Router> router;  ///< if set, feed_forward is a stack of experts
    FeedForward feed_forward;
    /// If set, these normalize the mixer and feed-forward outputs before they are added to the residual stream.
    std::optional<RmsNorm> mixer_post_norm;
    std::optional<RmsNorm> feed_forward_post_norm;

    const Attention* get_attention() const { return std::get_if<Attention>(&mixer); }
    const Convolution* get_convolution() const { return std::get_if<Convolution>(&mixer); }
};

/// The layout of a sequence's state between forward passes. Each layer adds its part when it is loaded.
struct CacheLayout {
    KvLayout kv;
    ConvLayout conv;
};

/// The hyperparameters that all layers of a model share.
struct LayerSettings {
    int layer_count = 0;
    int hidden_size = 0;
    int head_count = 0;
    int head_size = 0;
    float epsilon = 0;
    bool has_post_norms = false;
    bool has_attention_gates = false;

    struct AttentionScope {
        AttentionMask mask;
        std::vector<float> rope_frequencies;
    };
    AttentionScope global;
    AttentionScope sliding_window;
    std::vector<bool> uses_sliding_window;  ///< indexed by layer
};

LayerSettings read_layer_settings(WeightLoader& loader, float default_theta, AttentionMask mask);
RmsNorm load_norm(WeightLoader& loader, const std::string& name, int size, float epsilon);
/// Loads a depthwise kernel, transposed from the file's [channel][tap] to [tap][channel].
std::span<const float> load_conv_weights(WeightLoader& loader, const std::string& name, WeightLoader::Shape shape,
                                         int hidden_size);
/// If `expert_count` is set, loads the stacked `_exps` tensors.
FeedForward load_swiglu(WeightLoader& loader, const std::string& prefix, int hidden_size,
                        std::optional<int> expert_count = {});
Layer load_layer(WeightLoader& loader, int index, bool is_attention, const LayerSettings& settings, CacheLayout& cache);

}  // namespace runnel
