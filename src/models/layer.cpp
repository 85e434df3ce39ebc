#include "models/layer.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "base/error.h"
#include "base/format.h"

namespace runnel {
namespace {

Attention load_attention(WeightLoader& loader, const std::string& prefix, const LayerSettings& settings,
                         const LayerSettings::AttentionScope& scope, KvLayout& layout) {
    const int query_size = settings.head_count * settings.head_size;
    const int kv_size = loader.get_dimension(prefix + "attn_k.weight", 1);
    if (kv_size % settings.head_size != 0 || query_size % kv_size != 0) {
        throw_error("tensor {}attn_k.weight has {} rows; expected head size {} times a divisor of the {} query heads",
                    prefix, kv_size, settings.head_size, settings.head_count);
    }
    // `llama` files use adjacent RoPE pairs and have no QK norm.
    const bool is_llama = loader.get_architecture() == "llama";
    const auto load_qk_matrix = [&](const char* name, int row_count) {
        const Tensor& tensor = loader.get_tensor(prefix + name, {settings.hidden_size, row_count});
        return loader.load_tensor(loader.apply_quantization(
            is_llama ? permute_for_rope(tensor, settings.head_size, RopeLayout::Neox) : tensor));
    };
    const auto load_head_norm = [&](const char* name) -> std::optional<RmsNorm> {
        if (is_llama) return std::nullopt;
        return load_norm(loader, prefix + name, settings.head_size, settings.epsilon);
    };
    return {.query = load_qk_matrix("attn_q.weight", query_size),
            .key = load_qk_matrix("attn_k.weight", kv_size),
            .value = loader.load_matrix(prefix + "attn_v.weight", {settings.hidden_size, kv_size}),
            .output = loader.load_matrix(prefix + "attn_output.weight", {query_size, settings.hidden_size}),
            .query_norm = load_head_norm("attn_q_norm"),
            .key_norm = load_head_norm("attn_k_norm"),
            .gate = settings.has_attention_gates
                        ? std::optional(loader.load_matrix(prefix + "attn_gate.weight",
                                                           {settings.hidden_size, settings.head_count}))
                        : std::nullopt,
            .rope_frequencies = scope.rope_frequencies,
            .mask = scope.mask,
            .kv_layer = layout.add_layer(kv_size / settings.head_size, settings.head_size)};
}

Convolution load_convolution(WeightLoader& loader, const std::string& prefix, int hidden_size, ConvLayout& layout) {
    constexpr int max_kernel_size = 16;
    const std::string name = prefix + "shortconv.conv.weight";
    const int kernel_size = loader.get_dimension(name, 0);
    if (kernel_size > max_kernel_size)
        throw_error("tensor {} has kernel size {}; expected at most {}", name, kernel_size, max_kernel_size);
    return {.gated = {.input = loader.load_matrix(prefix + "shortconv.in_proj.weight", {hidden_size, 3 * hidden_size}),
                      .kernel_size = kernel_size,
                      .weights = load_conv_weights(loader, name, {kernel_size, hidden_size}, hidden_size),
                      .ring = layout.add_layer(kernel_size, hidden_size)},
            .output = loader.load_matrix(prefix + "shortconv.out_proj.weight", {hidden_size, hidden_size})};
}

std::vector<float> transpose_conv_weights(const std::vector<float>& by_channel, int hidden_size) {
    const size_t kernel_size = by_channel.size() / hidden_size;
    std::vector<float> by_tap(by_channel.size());
    for (size_t i = 0; i < by_tap.size(); ++i) by_tap[i % kernel_size * hidden_size + i / kernel_size] = by_channel[i];
    return by_tap;
}

/// Loads the 1D kernel as the middle row of a square 2D kernel.
Conv2dKernel load_centered_kernel(WeightLoader& loader, const std::string& prefix, int kernel_size, int hidden_size) {
    const std::string name = prefix + "shortconv.conv.weight";
    if (kernel_size % 2 == 0)
        throw_error("tensor {} has kernel size {}; expected an odd size in a non-causal model", name, kernel_size);
    const auto row = transpose_conv_weights(loader.read_floats(name, {kernel_size, hidden_size}), hidden_size);
    std::vector<float> square(kernel_size * row.size());
    std::ranges::copy(row, &square[kernel_size / 2 * row.size()]);
    return {kernel_size, loader.upload_constant(square)};
}

Router load_router(WeightLoader& loader, const std::string& prefix, int hidden_size) {
    constexpr int sigmoid_gating = 2;
    loader.read_int("expert_gating_func", sigmoid_gating, sigmoid_gating, sigmoid_gating);
    const int expert_count = loader.get_dimension(prefix + "ffn_gate_inp.weight", 1);
    const std::string bias = prefix + "exp_probs_b.bias";
    const double scale = loader.find_value<double>("expert_weights_scale").value_or(0);
    return {.gate = loader.load_tensor(loader.get_tensor(prefix + "ffn_gate_inp.weight", {hidden_size, expert_count})),
            .bias = loader.upload_constant(loader.has_tensor(bias) ? loader.read_floats(bias, {expert_count})
                                                                   : std::vector<float>(expert_count)),
            .top_k = loader.read_int("expert_used_count", 1, std::min(expert_count, 64)),
            .normalizes_weights = loader.find_value<bool>("expert_weights_norm").value_or(true),
            .scale = scale == 0 ? 1 : loader.read_positive_float("expert_weights_scale")};
}

/// A tensor present in one layer is then required in all, because skipping it would silently change the model.
bool has_tensor_in_any_layer(const WeightLoader& loader, int layer_count, std::string_view tensor) {
    for (int i = 0; i < layer_count; ++i) {
        if (loader.has_tensor(std::format("blk.{}.{}.weight", i, tensor))) return true;
    }
    return false;
}

/// Files disable a pair's rotation with a huge divisor. Its frequency is set to 0 to avoid slow subnormal sines.
void apply_rope_freq_factors(WeightLoader& loader, std::vector<float>& frequencies) {
    constexpr float no_rotation_divisor = 1e20F;
    const std::vector<float> divisors = loader.read_floats("rope_freqs.weight", {std::ssize(frequencies)});
    for (size_t j = 0; j < divisors.size(); ++j) {
        if (divisors[j] <= 0)
            throw_error("tensor rope_freqs.weight holds {}; expected positive divisors", format_float(divisors[j]));
        frequencies[j] = divisors[j] < no_rotation_divisor ? frequencies[j] / divisors[j] : 0;
    }
}

void read_sliding_window(const WeightLoader& loader, LayerSettings& settings) {
    const std::string key = loader.make_key("attention.sliding_window_pattern");
    settings.uses_sliding_window =
        loader.get_metadata().find<std::vector<bool>>(key).value_or(std::vector<bool>(settings.layer_count));
    if (std::ssize(settings.uses_sliding_window) != settings.layer_count) {
        throw_error("{} has {} entries; expected one for each of {} layers", key, settings.uses_sliding_window.size(),
                    settings.layer_count);
    }
    if (!loader.get_metadata().contains(key)) loader.reject_keys({"attention.sliding_window"});
    if (std::ranges::count(settings.uses_sliding_window, true) == 0) return;
    settings.sliding_window = {
        {.window_size = loader.read_int("attention.sliding_window", 1, std::numeric_limits<int>::max())},
        compute_rope_frequencies(settings.head_size / 2, loader.read_positive_float("rope.freq_base_swa", 1e4F))};
}

/// Rejects metadata that changes the forward pass without changing the name or shape of any tensor.
void reject_unsupported_keys(const WeightLoader& loader, int head_size) {
    loader.reject_keys({"rope.scaling.type", "rope.scaling.alpha", "rope.dimension_sections", "logit_scale",
                        "embedding_scale", "final_logit_softcapping", "final_logit_sigmoid_capping",
                        "attn_logit_softcapping", "router_logit_softcapping", "attention.max_alibi_bias",
                        "attention.clamp_kqv", "attention.qk_clip", "attention.temperature_scale",
                        "attention.shared_kv_layers", "swiglu_clamp", "swiglu_clamp_exp", "use_parallel_residual",
                        "swin_norm", "classifier_free_guidance"});
    // 0 means that the key is not set.
    const auto require_value = [&loader](std::string_view name, double expected) {
        const double value = loader.find_value<double>(name).value_or(0);
        if (value != 0 && !(std::abs(value - expected) <= 1e-6 * expected)) {
            throw_error("{} is {}; Runnel supports only {}", loader.make_key(name), format_float(value),
                        format_float(expected));
        }
    };
    for (const std::string_view name : {"rope.scaling.attn_factor", "residual_scale", "attention.output_scale",
                                        "attention.value_scale", "expert_group_count", "num_loops", "loop.count"}) {
        require_value(name, 1);
    }
    if (!loader.get_metadata().contains(loader.make_key("rope.scaling.type"))) {  // llama.cpp then scales linearly
        require_value("rope.scaling.factor", 1);
        require_value("rope.scale_linear", 1);
    }
    require_value("attention.scale", 1 / std::sqrt(head_size));
    require_value("rope.dimension_count_swa", head_size);
}

}  // namespace

std::span<const float> load_conv_weights(WeightLoader& loader, const std::string& name, WeightLoader::Shape shape,
                                         int hidden_size) {
    return loader.upload_constant(transpose_conv_weights(loader.read_floats(name, shape), hidden_size));
}

FeedForward load_swiglu(WeightLoader& loader, const std::string& prefix, int hidden_size,
                        std::optional<int> expert_count) {
    const std::string suffix = expert_count ? "_exps.weight" : ".weight";
    const int stack_size = expert_count.value_or(1);
    const int intermediate_size = loader.get_dimension(prefix + "ffn_gate" + suffix, 1);  // the GGUF key can be wrong
    return {.activation = Activation::SwiGlu,
            .gate = loader.load_matrix(prefix + "ffn_gate" + suffix, {hidden_size, intermediate_size, stack_size}),
            .up = loader.load_matrix(prefix + "ffn_up" + suffix, {hidden_size, intermediate_size, stack_size}),
            .down = loader.load_matrix(prefix + "ffn_down" + suffix, {intermediate_size, hidden_size, stack_size})};
}

LayerSettings read_layer_settings(WeightLoader& loader, float default_theta, AttentionMask mask) {
    LayerSettings settings{.layer_count = loader.read_int("block_count", 1, 1024),
                           .hidden_size = loader.read_int("embedding_length", 1, max_dimension / 16),
                           .head_count = loader.read_int("attention.head_count", 1, 1024),
                           .epsilon = loader.read_positive_float("attention.layer_norm_rms_epsilon")};
    settings.head_size =
        loader.read_int("attention.key_length", 1, max_dimension, settings.hidden_size / settings.head_count);
    if (settings.head_size < 2 || settings.head_size > max_head_size || settings.head_size % 2 != 0) {
        throw_error("head_count {} and embedding_length {} give head size {}; expected an even size up to {}",
                    settings.head_count, settings.hidden_size, settings.head_size, max_head_size);
    }
    loader.read_int("rope.dimension_count", settings.head_size, settings.head_size, settings.head_size);
    reject_unsupported_keys(loader, settings.head_size);
    settings.has_post_norms = has_tensor_in_any_layer(loader, settings.layer_count, "post_attention_norm");
    settings.has_attention_gates = has_tensor_in_any_layer(loader, settings.layer_count, "attn_gate");
    settings.global = {mask, compute_rope_frequencies(settings.head_size / 2,
                                                      loader.read_positive_float("rope.freq_base", default_theta))};
    if (loader.has_tensor("rope_freqs.weight")) apply_rope_freq_factors(loader, settings.global.rope_frequencies);
    read_sliding_window(loader, settings);
    return settings;
}

RmsNorm load_norm(WeightLoader& loader, const std::string& name, int size, float epsilon) {
    return {loader.load_vector(name + ".weight", {size}), epsilon};
}

Layer load_layer(WeightLoader& loader, int index, bool is_attention, const LayerSettings& settings,
                 CacheLayout& cache) {
    const std::string prefix = std::format("blk.{}.", index);
    const int hidden_size = settings.hidden_size;
    Layer layer{.mixer_norm = load_norm(loader, prefix + "attn_norm", hidden_size, settings.epsilon)};
    if (is_attention) {
        const auto& scope = settings.uses_sliding_window[index] ? settings.sliding_window : settings.global;
        layer.mixer = load_attention(loader, prefix, settings, scope, cache.kv);
    } else {
        auto& conv = layer.mixer.emplace<Convolution>(load_convolution(loader, prefix, hidden_size, cache.conv));
        if (!settings.global.mask.is_causal)
            conv.centered_kernel = load_centered_kernel(loader, prefix, conv.gated.kernel_size, hidden_size);
    }
    layer.feed_forward_norm = load_norm(loader, prefix + "ffn_norm", hidden_size, settings.epsilon);
    const bool has_experts =
        loader.has_tensor(prefix + "ffn_gate_inp.weight") || loader.has_tensor(prefix + "ffn_gate_exps.weight");
    if (has_experts && loader.get_architecture() == "lfm2moe") layer.router = load_router(loader, prefix, hidden_size);
    layer.feed_forward = load_swiglu(loader, prefix, hidden_size,
                                     layer.router ? std::optional(layer.router->gate.row_count) : std::nullopt);
    if (settings.has_post_norms) {
        layer.mixer_post_norm = load_norm(loader, prefix + "post_attention_norm", hidden_size, settings.epsilon);
        layer.feed_forward_post_norm = load_norm(loader, prefix + "post_ffw_norm", hidden_size, settings.epsilon);
    }
    return layer;
}

}  // namespace runnel
