#include "models/vision_weights.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <functional>

#include "base/error.h"

namespace runnel {
namespace {

std::string read_projector_type(const WeightLoader& loader) {
    if (loader.get_architecture() != "clip") {
        throw_error("the architecture is '{}'; expected an mmproj file, whose architecture is 'clip'",
                    loader.get_architecture());
    }
    const auto type = loader.get_metadata().find<std::string>("clip.vision.projector_type");
    return type ? *type : loader.get_metadata().get<std::string>("clip.projector_type");
}

std::vector<float> read_channel_values(const WeightLoader& loader, const char* name) {
    const auto values = loader.find_value<std::vector<double>>(name).value_or(std::vector(3, 0.5));
    if (values.size() != 3) throw_error("{} has {} values; expected 3", loader.make_key(name), values.size());
    return {values.begin(), values.end()};
}

std::vector<float> read_optional_bias(WeightLoader& loader, const std::string& name, int size) {
    return loader.has_tensor(name + ".bias") ? loader.read_floats(name + ".bias", {size}) : std::vector<float>();
}

Matrix load_linear(WeightLoader& loader, const std::string& name, int input_size, int output_size) {
    const Tensor& weight = loader.get_tensor(name + ".weight", {input_size, output_size});
    return loader.load_tensor(weight, read_optional_bias(loader, name, output_size));
}

LayerNorm load_layer_norm(WeightLoader& loader, const std::string& name, int size, float epsilon) {
    return {loader.load_vector(name + ".weight", {size}), loader.load_vector(name + ".bias", {size}), epsilon};
}

FeedForward load_mlp(WeightLoader& loader, const std::string& up, const std::string& down, int input_size,
                     int output_size, Activation activation) {
    const int intermediate_size = loader.get_dimension(up + ".weight", 1);
    return {.activation = activation,
            .up = load_linear(loader, up, input_size, intermediate_size),
            .down = load_linear(loader, down, intermediate_size, output_size)};
}

/// The file stores a convolution kernel [x, y, channel, output], which has the byte layout of a matrix. A video kernel
/// has one such tensor for each of two frames; a still image fills both frames, so the two are summed.
Matrix load_patch_embedding(WeightLoader& loader, int patch_size, int hidden_size) {
    const std::string name = "v.patch_embd.weight";
    const WeightLoader::Shape shape{patch_size, patch_size, 3, hidden_size};
    Tensor kernel = loader.get_tensor(name, shape);
    if (loader.has_tensor(name + ".1")) {
        std::vector<float> sum = kernel.to_floats();
        std::ranges::transform(sum, loader.get_tensor(name + ".1", shape).to_floats(), sum.begin(), std::plus());
        kernel = make_memory_tensor(name, BlockType::F32, kernel.shape, std::as_bytes(std::span(sum)));
    }
    return loader.load_tensor(reshape(kernel, {3 * patch_size * patch_size, hidden_size}),
                              read_optional_bias(loader, "v.patch_embd", hidden_size));
}

/// Defines the KV cache layout that all attention layers of the tower share.
KvLayer make_kv_layer(const WeightLoader& loader, VisionWeights& tower) {
    const int head_count = loader.read_int("vision.attention.head_count", 1, 1024);
    if (tower.hidden_size % head_count != 0 || tower.hidden_size / head_count > max_head_size) {
        throw_error("vision head_count is {}; expected a divisor of embedding_length {} with a head size of at most {}",
                    head_count, tower.hidden_size, max_head_size);
    }
    const int kv_head_count = loader.read_int("vision.attention.head_count_kv", 1, head_count, head_count);
    if (head_count % kv_head_count != 0)
        throw_error("vision head_count_kv is {}; expected a divisor of {}", kv_head_count, head_count);
    return tower.kv_layout.add_layer(kv_head_count, tower.hidden_size / head_count);
}

Attention load_attention(WeightLoader& loader, const std::string& prefix, int hidden_size, const KvLayer& kv_layer) {
    const int kv_size = kv_layer.get_head_count() * kv_layer.get_head_size();
    return {.query = load_linear(loader, prefix + "attn_q", hidden_size, hidden_size),
            .key = load_linear(loader, prefix + "attn_k", hidden_size, kv_size),
            .value = load_linear(loader, prefix + "attn_v", hidden_size, kv_size),
            .output = load_linear(loader, prefix + "attn_out", hidden_size, hidden_size),
            .mask = no_mask,
            .kv_layer = kv_layer};
}

Convolution load_conv2d(WeightLoader& loader, const std::string& prefix, int hidden_size) {
    constexpr int max_kernel_size = 15;
    const std::string name = prefix + "conv2d_spatial.weight";
    const int kernel_size = loader.get_dimension(name, 0);
    if (kernel_size % 2 == 0 || kernel_size > max_kernel_size)
        throw_error("tensor {} has kernel size {}; expected an odd size up to {}", name, kernel_size, max_kernel_size);
    const WeightLoader::Shape shape{kernel_size, kernel_size, 1, hidden_size};
    return {.gated = {.input = load_linear(loader, prefix + "conv2d_in_proj", hidden_size, 3 * hidden_size)},
            .output = load_linear(loader, prefix + "conv2d_out_proj", hidden_size, hidden_size),
            .centered_kernel = Conv2dKernel{kernel_size, load_conv_weights(loader, name, shape, hidden_size)}};
}

FeedForward load_projector(WeightLoader& loader, const std::string& up_name, const VisionWeights& tower) {
    return load_mlp(loader, up_name, "mm.2", tower.hidden_size * tower.get_patches_per_group(),
                    loader.get_dimension("mm.2.weight", 1), Activation::Gelu);
}

void load_lfm2_tower(WeightLoader& loader, int layer_count, const KvLayer& kv_layer, VisionWeights& tower) {
    const int hidden_size = tower.hidden_size;
    const float epsilon = loader.read_positive_float("vision.attention.layer_norm_epsilon", 1e-6F);
    const int grid_size = static_cast<int>(std::lround(std::sqrt(loader.get_dimension("v.position_embd.weight", 1))));
    tower.position_grid_size = grid_size;
    tower.position_embeddings = loader.read_floats("v.position_embd.weight", {hidden_size, grid_size * grid_size});
    for (int i = 0; i < layer_count; ++i) {
        const std::string prefix = std::format("v.blk.{}.", i);
        Layer& layer = tower.layers.emplace_back();
        layer.mixer_norm = load_layer_norm(loader, prefix + "ln1", hidden_size, epsilon);
        layer.mixer = load_attention(loader, prefix, hidden_size, kv_layer);
        layer.feed_forward_norm = load_layer_norm(loader, prefix + "ln2", hidden_size, epsilon);
        layer.feed_forward =
            load_mlp(loader, prefix + "ffn_up", prefix + "ffn_down", hidden_size, hidden_size, Activation::GeluTanh);
    }
    tower.final_norm = load_layer_norm(loader, "v.post_ln", hidden_size, epsilon);
    tower.merge_factor = loader.read_int("vision.projector.scale_factor", 1, 8, 2);
    const int merged_size = hidden_size * tower.get_patches_per_group();
    if (loader.has_tensor("mm.input_norm.weight"))
        tower.merged_norm = load_layer_norm(loader, "mm.input_norm", merged_size, 1e-5F);
    tower.projector = load_projector(loader, "mm.1", tower);
}

void load_lfm3_tower(WeightLoader& loader, int layer_count, const KvLayer& kv_layer, VisionWeights& tower) {
    // No GGUF key stores these two values.
    constexpr float theta = 1e6F;
    constexpr float projector_epsilon = 1e-6F;
    const int hidden_size = tower.hidden_size;
    const float epsilon = loader.read_positive_float("vision.attention.layer_norm_epsilon", 1e-5F);
    if (kv_layer.get_head_size() % 4 != 0)
        throw_error("vision head size is {}; expected a multiple of 4", kv_layer.get_head_size());
    tower.rope_frequencies = compute_rope_frequencies(kv_layer.get_head_size() / 4, theta);
    tower.embedding_norm = load_norm(loader, "v.embedding_norm", hidden_size, epsilon);
    for (int i = 0; i < layer_count; ++i) {
        const std::string prefix = std::format("v.blk.{}.", i);
        Layer& layer = tower.layers.emplace_back();
        layer.mixer_norm = load_norm(loader, prefix + "ln1", hidden_size, epsilon);
        if (loader.has_tensor(prefix + "conv2d_in_proj.weight")) {
            layer.mixer = load_conv2d(loader, prefix, hidden_size);
        } else {
            auto& attention = layer.mixer.emplace<Attention>(load_attention(loader, prefix, hidden_size, kv_layer));
            attention.query_norm = load_norm(loader, prefix + "attn_q_norm", kv_layer.get_head_size(), epsilon);
            attention.key_norm = load_norm(loader, prefix + "attn_k_norm", kv_layer.get_head_size(), epsilon);
        }
        layer.feed_forward_norm = load_norm(loader, prefix + "ln2", hidden_size, epsilon);
        layer.feed_forward = load_swiglu(loader, prefix, hidden_size);
    }
    tower.final_norm = load_layer_norm(loader, "mm.input_norm", hidden_size, projector_epsilon);
    tower.merge_factor = loader.read_int("vision.spatial_merge_size", 1, 8, 2);
    tower.projector = load_projector(loader, "mm.0", tower);
}

}  // namespace

VisionWeights load_vision_weights(WeightLoader& loader) {
    const std::string type = read_projector_type(loader);
    if (type != "lfm2" && type != "lfm3vl")
        throw_error("the mmproj's projector type is '{}'; expected 'lfm2' or 'lfm3vl'", type);
    VisionWeights tower{.hidden_size = loader.read_int("vision.embedding_length", 1, max_dimension / 64),
                        .patch_size = loader.read_int("vision.patch_size", 1, 64),
                        .pixel_mean = read_channel_values(loader, "vision.image_mean"),
                        .pixel_std = read_channel_values(loader, "vision.image_std")};
    const KvLayer kv_layer = make_kv_layer(loader, tower);
    tower.patch_embedding = load_patch_embedding(loader, tower.patch_size, tower.hidden_size);
    const auto load_tower = type == "lfm2" ? load_lfm2_tower : load_lfm3_tower;
    load_tower(loader, loader.read_int("vision.block_count", 1, 1024), kv_layer, tower);
    loader.reject_unused_tensors({"a.", "mm.a."});  // an audio encoder may share the file
    return tower;
}

}  // namespace runnel
