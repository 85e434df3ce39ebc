#include "formats/hf_config.h"

#include <array>
#include <format>

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace runnel {
namespace {

struct ModelClass {
    std::string_view name;
    std::string_view model_type;  ///< matched if the config has no "architectures"
    HfArchitecture architecture;
};

constexpr std::string_view bidirectional_class = "Lfm2BidirectionalModel";
constexpr HfArchitecture lfm2_encoder{.family = ModelFamily::Lfm2, .is_headless = true, .is_bidirectional = true};

constexpr auto model_classes = std::to_array<ModelClass>({
    {"Lfm2ForCausalLM", "lfm2", {ModelFamily::Lfm2}},
    {"LFM2ForCausalLM", "lfm2", {ModelFamily::Lfm2}},
    {"Lfm2Model", {}, {.family = ModelFamily::Lfm2, .is_headless = true}},
    {bidirectional_class, {}, lfm2_encoder},
    {"Lfm2BidirectionalForMaskedLM", {}, lfm2_encoder},
    {"Lfm2MoeForCausalLM", "lfm2_moe", {ModelFamily::Lfm2Moe}},
    {"Lfm2VlForConditionalGeneration", "lfm2_vl", {.family = ModelFamily::Lfm2, .has_vision = true}},
    {"Lfm3ForCausalLM", "lfm3", {ModelFamily::Lfm3}},
    {"Lfm3VlForConditionalGeneration", "lfm3_vl", {.family = ModelFamily::Lfm3, .has_vision = true}},
    {"LlamaForCausalLM", "llama", {ModelFamily::Llama}},
    {"Lfm2DSparkDraftModel", {}, {ModelFamily::Drafter}},
    {"DSparkDraftModel", {}, {ModelFamily::Drafter}},
    {"Qwen3DSparkModel", {}, {ModelFamily::Drafter}},
    {"DSparkSpeculator", {}, {ModelFamily::Drafter}},
});

constexpr std::string_view encoder_description = "an unsupported encoder or embedding model";

[[noreturn]] void throw_non_generative(const JsonNode& setting, std::string_view description) {
    setting.reject(std::format("that is {}, which does not generate text", description));
}

/// Returns the class name without its module and without the prefix that PyTorch FSDP adds to a sharded model.
std::string parse_class_name(const JsonNode& setting) {
    auto name = setting.as<std::string>();
    name.erase(0, name.rfind('.') + 1);
    return name.starts_with("FSDP") ? name.substr(4) : name;
}

/// Throws Error for classes that reuse a generative model's weights for another task.
void reject_repurposed_class(const JsonNode& setting) {
    const std::string name = parse_class_name(setting);
    if (name.starts_with("D1")) throw_non_generative(setting, "a decision model");
    if (name.contains("Bidirectional")) throw_non_generative(setting, encoder_description);
}

void reject_unsupported_heads(const JsonNode& setting) {
    const std::string name = parse_class_name(setting);
    for (const char* head : {"Classif", "QuestionAnswering", "MultipleChoice", "Reward"}) {
        if (name.contains(head)) throw_non_generative(setting, "a classifier");
    }
    for (const char* suffix :
         {"ForMaskedLM", "Lfm2MoeModel", "Lfm2VlModel", "Lfm3Model", "Lfm3VlModel", "LlamaModel", "BertModel"}) {
        if (name.ends_with(suffix)) throw_non_generative(setting, encoder_description);
    }
}

HfArchitecture identify_class(const JsonNode& config) {
    // d1-3B has the same class and tensor names as its base model, and differs only in auto_map.
    const JsonNode auto_class = config["auto_map"]["AutoModel"];
    const bool is_bidirectional = auto_class.is_string() && parse_class_name(auto_class) == bidirectional_class;
    if (auto_class.is_string() && !is_bidirectional) reject_repurposed_class(auto_class);

    const std::vector<JsonNode> classes = config["architectures"].get_items();
    const JsonNode setting = classes.empty() ? config["model_type"] : classes.front();
    const std::string name = parse_class_name(setting);
    for (const auto& [class_name, model_type, architecture] : model_classes) {
        if (name.empty() || name != (classes.empty() ? model_type : class_name)) continue;
        if (!is_bidirectional) return architecture;
        if (architecture.family != ModelFamily::Lfm2 || architecture.has_vision) reject_repurposed_class(auto_class);
        return lfm2_encoder;
    }
    reject_repurposed_class(setting);
    reject_unsupported_heads(setting);
    setting.reject(
        "the supported architectures are Lfm2ForCausalLM, Lfm2MoeForCausalLM, Lfm2VlForConditionalGeneration, "
        "Lfm3ForCausalLM, Lfm3VlForConditionalGeneration, Lfm2DSparkDraftModel, Lfm2BidirectionalModel, "
        "Lfm2BidirectionalForMaskedLM, Lfm2Model and LlamaForCausalLM");
}

void reject_non_causal(const JsonNode& config) {
    if (!config["is_causal"].value_or(true)) throw_non_generative(config["is_causal"], encoder_description);
    const JsonNode bidirectional = config["use_bidirectional_attention"];
    if (bidirectional.value_or(false)) throw_non_generative(bidirectional, encoder_description);
}

void reject_rope_scaling(const JsonNode& rope) {
    const JsonNode type = select_present({rope["rope_type"], rope["type"]});
    if (type.value_or<std::string>("default") != "default") type.reject("RoPE scaling is not supported");
}

void reject_partial_rope(const JsonNode& settings) {
    const JsonNode fraction = settings["partial_rotary_factor"];
    if (fraction.value_or(1.0) != 1) fraction.reject("partial RoPE is not supported");
}

void reject_unsupported_rope(const JsonNode& rope) {
    reject_rope_scaling(rope);
    reject_partial_rope(rope);
}

/// Rotated and Hadamard-transformed weights have the usual names, shapes and types, but need transformed inputs.
void reject_weight_transforms(const JsonNode& config) {
    for (const JsonNode& section : {config, config["quantization_config"]}) {
        if (!section.is_object()) continue;
        for (const auto& [key, value] : section.get_members()) {
            if (!key.contains("hadamard") && key != "transform_config") continue;
            if (value && !value.get_json()->empty() && *value.get_json() != false)
                value.reject("Hadamard-transformed or rotated weights are not supported");
        }
    }
}

void reject_unsupported_layers(const JsonNode& config, ModelFamily family) {
    for (const char* key : {"conv_bias", "attention_bias", "mlp_bias"}) {
        if (config[key].value_or(false)) config[key].reject("layers with biases are not supported");
    }
    reject_unsupported_rope(config["rope_scaling"]);
    reject_unsupported_rope(config["rope_parameters"]);
    reject_partial_rope(config);
    if (const JsonNode rope = config["rope_parameters"]; rope && family == ModelFamily::Lfm3) {
        const JsonNode global = rope["full_attention"];
        if (!global) rope.reject("it must have settings for full_attention");
        if (global["rope_type"] != "proportional") reject_rope_scaling(global);
        if (global["factor"].value_or(1.0) != 1) global["factor"].reject("RoPE scaling is not supported");
        reject_unsupported_rope(rope["sliding_attention"]);
    }
    if (!is_lfm(family)) require_value<std::string>(config["hidden_act"], "silu");
    for (const JsonNode& item : config["layer_types"].get_items()) {
        const auto type = item.as<std::string>();
        const bool is_convolution = is_lfm(family) && (type == "conv" || type == "short_conv");
        const bool is_sliding = family == ModelFamily::Lfm3 && type == "sliding_attention";
        if (!is_convolution && !is_sliding && type != "full_attention") item.reject("that layer type is not supported");
    }
    if (family == ModelFamily::Lfm2Moe && !config["norm_topk_prob"].value_or(true))
        config["norm_topk_prob"].reject("GGUF's lfm2moe always normalizes");
}

}  // namespace

bool has_architecture(const JsonNode& config) {
    return config["architectures"] || config["model_type"];
}

HfArchitecture read_architecture(const JsonNode& config) {
    HfArchitecture architecture = identify_class(config);
    const JsonNode text_config = select_text_config(config, architecture.has_vision);
    if (text_config["model_type"].value_or<std::string>("") == "lfm2_moe") architecture.family = ModelFamily::Lfm2Moe;
    if (architecture.family == ModelFamily::Drafter) {
        require_value<std::string>(find_drafter_setting(config, "markov_head_type"), "vanilla");
    } else if (!architecture.is_bidirectional) {
        reject_non_causal(config);
        reject_non_causal(text_config);
    }
    reject_weight_transforms(config);
    reject_weight_transforms(text_config);
    reject_unsupported_layers(text_config, architecture.family);
    return architecture;
}

bool has_quantization_config(const JsonNode& config) {
    const auto has_setting = [](const JsonNode& section) {
        return section["quantization_config"] || section["quantization"] || section["compression_config"];
    };
    return has_setting(config) || has_setting(config["text_config"]);
}

JsonNode select_text_config(const JsonNode& config, bool has_vision) {
    return has_vision ? config["text_config"] : select_present({config["transformer_layer_config"], config});
}

JsonNode find_drafter_setting(const JsonNode& config, std::string_view key) {
    return select_present({config["dflash_config"][key], config[key], config["transformer_layer_config"][key]});
}

}  // namespace runnel
