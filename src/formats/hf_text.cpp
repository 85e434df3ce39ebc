#include <algorithm>
#include <format>

#include "base/error.h"
#include "formats/hf_config.h"
#include "formats/hf_directory.h"
#include "formats/hf_tokenizer.h"
#include "formats/json_file.h"

// Translates config.json to GGUF metadata for text models and drafters. Defaults match the transformers classes.

namespace runnel {
namespace {

constexpr uint32_t max_config_layers = 4096;
constexpr uint32_t lfm3_head_size = 128;

enum class HfLayerType { Convolution, FullAttention, SlidingAttention };
using enum HfLayerType;

const char* to_gguf_architecture(ModelFamily family) {
    if (family == ModelFamily::Lfm2Moe) return "lfm2moe";
    if (family == ModelFamily::Lfm3) return "lfm3";
    if (family == ModelFamily::Llama) return "llama";
    return family == ModelFamily::Drafter ? "dflash" : "lfm2";
}

class TextCheckpointBuilder {
public:
    explicit TextCheckpointBuilder(const HfDirectory& directory)
        : directory_(directory),
          config_(directory.get_text_config()),
          layout_{.family = family_, .layer_count = config_["num_hidden_layers"].get_count()},
          result_{.path = directory.path, .files = directory.files} {}

    Checkpoint build() && {
        if (layout_.layer_count > max_config_layers)
            config_["num_hidden_layers"].reject(std::format("the limit is {}", max_config_layers));
        result_.metadata.set("general.architecture", to_gguf_architecture(family_));
        result_.metadata.set("general.type", "model");
        result_.metadata.set("general.name", directory_.get_model_name());
        add_dimension_keys();
        if (family_ == ModelFamily::Lfm2Moe) add_expert_keys();
        result_.tensors = to_gguf_tensors(directory_.weights, layout_);
        add_feed_forward_length();
        if (is_lfm3_) {
            add_sliding_window_keys();
            check_optional_tensors("use_sandwich_norm", ".post_ffw_norm.weight");
            check_optional_tensors("use_attention_gate", ".attn_gate.weight");
        }
        if (family_ == ModelFamily::Lfm2Moe && !config_["use_expert_bias"].value_or(true)) add_zero_expert_biases();
        if (family_ == ModelFamily::Drafter) {
            add_drafter_keys();
        } else {
            add_sampling_keys(directory_, result_.metadata);
            add_vocabulary();
            add_retrieval_head(directory_, result_);
        }
        return std::move(result_);
    }

private:
    /// Sets the metadata key "ARCHITECTURE.`key`".
    template <typename T>
    void set_key(std::string_view key, const T& value) {
        result_.metadata.set(std::format("{}.{}", to_gguf_architecture(family_), key), value);
    }

    void set_float_key(std::string_view key, const JsonNode& value, double fallback) {
        set_key(key, static_cast<float>(value.value_or(fallback)));
    }

    std::vector<HfLayerType> read_layer_types() const {
        std::vector<HfLayerType> layer_types;
        if (const JsonNode types = config_["layer_types"]) {
            for (const JsonNode& type : types.get_items()) {
                layer_types.push_back(type == "full_attention"      ? FullAttention
                                      : type == "sliding_attention" ? SlidingAttention
                                                                    : Convolution);
            }
            if (std::ssize(layer_types) != layout_.layer_count)
                types.reject(std::format("num_hidden_layers is {}", layout_.layer_count));
        } else if (const JsonNode attention_layers = config_["full_attn_idxs"]) {
            layer_types.assign(layout_.layer_count, Convolution);
            for (const JsonNode& layer : attention_layers.get_items()) {
                if (layer.get_count(0) >= layout_.layer_count)
                    layer.reject(std::format("num_hidden_layers is {}", layout_.layer_count));
                layer_types[layer.get_count(0)] = FullAttention;
            }
        } else {
            for (int i = 0; i < layout_.layer_count; ++i) {
                layer_types.push_back(!is_lfm3_ || i % 4 == 2 ? FullAttention
                                      : i % 4 == 0 && i > 0   ? SlidingAttention
                                                              : Convolution);
            }
        }
        return layer_types;
    }

    void add_dimension_keys() {
        const uint32_t hidden_size = config_["hidden_size"].get_count();
        const uint32_t head_count = select_present({config_["num_attention_heads"], config_["num_heads"]}).get_count();
        const uint32_t default_kv_heads = is_lfm3_ ? 4 : is_lfm_ ? 8 : head_count;
        const uint32_t kv_head_count = config_["num_key_value_heads"].get_count_or(default_kv_heads);
        const uint32_t head_size =
            config_["head_dim"].get_count_or(is_lfm3_ ? lfm3_head_size : hidden_size / head_count);
        std::vector<int32_t> kv_head_counts;
        for (const auto type : read_layer_types()) kv_head_counts.push_back(type == Convolution ? 0 : kv_head_count);
        const JsonNode rope = config_["rope_parameters"];
        const JsonNode theta = select_present(
            {rope["full_attention"]["rope_theta"], rope["rope_theta"], config_["rope_theta"], config_["theta"]});

        set_key("block_count", static_cast<uint32_t>(layout_.layer_count));
        set_key("context_length", config_["max_position_embeddings"].get_count_or(is_lfm_ ? 128000 : 2048));
        set_key("embedding_length", hidden_size);
        set_key("attention.head_count", head_count);
        set_float_key("rope.freq_base", theta, is_lfm_ ? 1e6 : 1e4);
        if (!is_lfm_ || is_lfm3_ || config_["head_dim"]) {
            set_key("attention.key_length", head_size);
            set_key("attention.value_length", head_size);
        }
        if (is_lfm_) {
            set_key("attention.head_count_kv", kv_head_counts);
            set_float_key("attention.layer_norm_rms_epsilon", config_["norm_eps"], 1e-5);
            set_key("shortconv.l_cache", config_["conv_L_cache"].get_count_or(is_lfm3_ ? 7 : 3));
            return;
        }
        set_key("attention.head_count_kv", kv_head_count);
        set_float_key("attention.layer_norm_rms_epsilon", config_["rms_norm_eps"], 1e-6);

        // GGUF has no key for the RoPE layout: `llama` always uses interleaved pairs, and `dflash` the NeoX layout.
        if (family_ == ModelFamily::Llama) {
            set_key("rope.dimension_count", head_size);
            layout_.permuted_head_size = head_size;
            layout_.rope_layout = RopeLayout::Interleaved;
        } else if (!find_setting("rope_is_neox_style").value_or(true)) {
            layout_.permuted_head_size = head_size;
        }
    }

    /// Full attention layers rotate only their highest-frequency pairs, with rope_type "proportional" or "default".
    void add_sliding_window_keys() {
        const JsonNode rope = config_["rope_parameters"];
        std::vector<bool> is_sliding;
        for (const HfLayerType type : read_layer_types()) is_sliding.push_back(type == SlidingAttention);
        set_key("attention.sliding_window", config_["sliding_window"].get_count_or(256));
        set_key("attention.sliding_window_pattern", is_sliding);
        set_float_key("rope.freq_base_swa", rope["sliding_attention"]["rope_theta"], 1e4);

        const auto head_size = static_cast<uint32_t>(config_["head_dim"].get_integer_or(lfm3_head_size, 2, 1 << 16));
        const JsonNode setting = rope["full_attention"]["partial_rotary_factor"];
        const double rotary_fraction = setting.value_or(rope ? 1.0 : 0.5);
        if (!(rotary_fraction >= 0 && rotary_fraction <= 1)) setting.reject("it must be from 0 to 1");
        std::vector divisors(head_size / 2, 1e30F);
        std::fill_n(divisors.begin(), static_cast<int>(rotary_fraction * head_size) / 2, 1.0F);
        set_key("rope.dimension_count", head_size);
        result_.tensors.push_back(make_memory_tensor("rope_freqs.weight", BlockType::F32, {std::ssize(divisors)},
                                                     std::as_bytes(std::span(divisors))));
    }

    /// Throws Error unless tensors ending in `suffix` exist exactly if `setting`, which GGUF does not store, is true.
    void check_optional_tensors(const char* setting, std::string_view suffix) const {
        const auto has_suffix = [suffix](const Tensor& tensor) { return tensor.name.ends_with(suffix); };
        const bool is_enabled = config_[setting].value_or(true);
        if (std::ranges::any_of(result_.tensors, has_suffix) == is_enabled) return;
        throw_error("{}: {} is {}, but the checkpoint has {} tensors blk.N{}", directory_.path.string(), setting,
                    is_enabled, is_enabled ? "no" : "the", suffix);
    }

    /// Takes the length from the gate tensor, because LFM2's config encodes it only indirectly.
    void add_feed_forward_length() {
        const Tensor* gate = result_.find_tensor("blk.0.ffn_gate.weight");
        const int64_t length = gate != nullptr ? gate->count_rows() : config_["intermediate_size"].get_count_or(0);
        set_key("feed_forward_length", static_cast<uint32_t>(length));
    }

    void add_expert_keys() {
        constexpr uint32_t sigmoid_gating = 2;
        layout_.expert_count = select_present({config_["num_experts"], config_["num_local_experts"]}).get_count();
        set_key("expert_count", static_cast<uint32_t>(layout_.expert_count));
        set_key("expert_used_count", config_["num_experts_per_tok"].get_count_or(4));
        set_key("expert_feed_forward_length", config_["moe_intermediate_size"].get_count());
        set_key("leading_dense_block_count", config_["num_dense_layers"].get_count_or(2, 0));
        set_key("expert_gating_func", sigmoid_gating);
        const JsonNode scale = config_["routed_scaling_factor"];
        if (scale.value_or(1.0) != 1) set_float_key("expert_weights_scale", scale, 1);
    }

    void add_zero_expert_biases() {
        std::erase_if(result_.tensors, [](const Tensor& tensor) { return tensor.name.ends_with(".exp_probs_b.bias"); });
        for (int64_t layer = 0; layer < layout_.layer_count; ++layer) {
            const std::string prefix = std::format("blk.{}.", layer);
            if (const Tensor* router = result_.find_tensor(prefix + "ffn_gate_inp.weight"))
                result_.tensors.push_back(make_zero_vector(prefix + "exp_probs_b.bias", router->count_rows()));
        }
    }

    JsonNode find_setting(std::string_view key) const { return find_drafter_setting(directory_.config, key); }

    void add_drafter_keys() {
        // GGUF and speculators configs index a hidden state by the next layer, other configs by the previous layer.
        const JsonNode aux_layer_ids = directory_.config["aux_hidden_state_layer_ids"];
        const JsonNode layer_ids = aux_layer_ids ? aux_layer_ids : find_setting("target_layer_ids");
        std::vector<int32_t> layers;
        for (const JsonNode& layer_id : layer_ids.get_items()) {
            const int64_t layer = layer_id.as<int64_t>() + (aux_layer_ids ? 0 : 1);
            if (layer < 0 || layer > max_config_layers) layer_id.reject("it must be a layer of the target");
            layers.push_back(layer);
        }
        if (layers.empty()) layer_ids.reject("it must list the target's layers that the drafter reads");

        const bool is_speculators_format = aux_layer_ids || directory_.config["transformer_layer_config"];
        set_key("block_size", find_setting("block_size").get_count());
        set_key("target_layers", layers);
        if (const JsonNode count = find_setting("num_target_layers")) set_key("target_block_count", count.get_count());
        set_key("sample_from_anchor", find_setting("sample_from_anchor").value_or(!is_speculators_format));
        if (result_.find_tensor("conf_proj.weight") == nullptr) set_key("has_confidence_head", false);
        set_key("vocab_size", config_["vocab_size"].get_count());
        result_.metadata.set("tokenizer.ggml.mask_token_id", find_setting("mask_token_id").get_count(0));

        if (result_.find_tensor("d2t") != nullptr) return;
        std::erase_if(result_.tensors, [](const Tensor& tensor) {  // copies of the target model's tensors
            return tensor.name == "token_embd.weight" || tensor.name == "output.weight";
        });
    }

    void add_vocabulary() {
        const Tensor* embedding = result_.find_tensor("token_embd.weight");
        if (!embedding) throw_error("{}: tensor model.embed_tokens.weight is missing", directory_.path.string());
        const JsonNode tied = select_present({config_["tie_embedding"], config_["tie_word_embeddings"]});
        if (!directory_.is_headless && !tied.value_or(is_lfm_) && result_.find_tensor("output.weight") == nullptr) {
            throw_error("{}: tensor lm_head.weight is missing, and config.json does not tie it to the embedding",
                        directory_.path.string());
        }
        set_key("vocab_size", static_cast<uint32_t>(embedding->count_rows()));
        add_tokenizer_keys(directory_, embedding->count_rows(), result_.metadata);
    }

    const HfDirectory& directory_;
    JsonNode config_;
    ModelFamily family_ = directory_.family;
    bool is_lfm_ = is_lfm(family_);
    bool is_lfm3_ = family_ == ModelFamily::Lfm3;
    ModelLayout layout_;
    Checkpoint result_;
};

}  // namespace

Checkpoint make_text_checkpoint(const HfDirectory& directory) {
    return TextCheckpointBuilder(directory).build();
}

void add_sampling_keys(const HfDirectory& directory, Metadata& metadata) {
    const JsonNode generation = read_json_file_if_present(directory.resolve_file("generation_config.json"));
    if (const JsonNode top_k = generation["top_k"])
        metadata.set<int32_t>("general.sampling.top_k", std::clamp<int64_t>(top_k.as<int64_t>(), 0, INT32_MAX));
    for (const auto& [setting, key] : {std::pair{"temperature", "temp"},
                                       {"top_p", "top_p"},
                                       {"min_p", "min_p"},
                                       {"repetition_penalty", "penalty_repeat"}}) {
        if (!generation[setting]) continue;
        metadata.set(std::format("general.sampling.{}", key), static_cast<float>(generation[setting].as<double>()));
    }
}

}  // namespace runnel
