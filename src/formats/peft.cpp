#include "formats/peft.h"

#include <cmath>
#include <cstring>

#include "base/error.h"
#include "formats/json_file.h"
#include "formats/safetensors.h"
#include "formats/tensor_names.h"

namespace runnel {
namespace {

void classify_adapter_tensors(const std::vector<Tensor>& tensors, PeftAdapter& adapter) {
    for (const Tensor& tensor : tensors) {
        std::string name = tensor.name;
        constexpr std::string_view prefix = "base_model.model.";
        if (name.starts_with(prefix)) name.erase(0, prefix.size());
        if (const size_t offset = name.find(".lora_"); offset != std::string::npos) {
            const std::string_view suffix = std::string_view(name).substr(offset + 1);
            LoraModule& lora = adapter.lora_modules[normalize_hf_name(name.substr(0, offset)) + ".weight"];
            lora.module = name.substr(0, offset);
            if (suffix == "lora_A.weight") {
                lora.lora_a = tensor;
            } else if (suffix == "lora_B.weight") {
                lora.lora_b = tensor;
            } else if (suffix == "lora_embedding_A") {
                lora.lora_b = transpose_matrix(tensor);
            } else if (suffix == "lora_embedding_B") {
                lora.lora_a = transpose_matrix(tensor);
            } else if (suffix.starts_with("lora_magnitude_vector") && !lora.module.ends_with("embed_tokens")) {
                lora.magnitude = tensor;
            } else {
                throw_error("the adapter's tensor {} is not a supported LoRA parameter", tensor.name);
            }
        } else if (const size_t base_offset = name.find(".base_layer."); base_offset != std::string::npos) {
            adapter.base_layers.emplace(normalize_hf_name(name.erase(base_offset, std::strlen(".base_layer"))), tensor);
        } else {
            adapter.trained_weights.emplace(normalize_hf_name(name), tensor);
        }
    }
}

/// PEFT patterns are regular expressions for a module name's suffix. Only literal names, the usual case, are supported.
bool is_pattern_match(std::string pattern, const JsonNode& setting, const std::string& module) {
    const bool is_anchored = pattern.starts_with('^');
    if (pattern.find_first_of("*+?|()[]{}") != std::string::npos)
        setting.reject("only literal module names are supported");
    std::erase_if(pattern, [](char c) { return c == '^' || c == '$' || c == '\\'; });
    return module == pattern || (!is_anchored && module.ends_with('.' + pattern));
}

float compute_lora_scale(const JsonNode& config, const LoraModule& lora) {
    double alpha = config["lora_alpha"].value_or(8.0);
    for (const auto& [pattern, value] : config["alpha_pattern"].get_members()) {
        if (!is_pattern_match(pattern, value, lora.module)) continue;
        alpha = value.as<double>();
        break;  // PEFT uses the first matching pattern
    }
    const auto rank = static_cast<double>(lora.lora_a.count_rows());
    return static_cast<float>(alpha / (config["use_rslora"].value_or(false) ? std::sqrt(rank) : rank));
}

JsonNode read_adapter_config(const std::filesystem::path& directory) {
    if (!is_present(directory / "adapter_config.json"))
        throw_error("{} is not a PEFT adapter directory: it has no adapter_config.json", directory.string());
    JsonNode config = read_json_file(directory / "adapter_config.json");
    if (config["peft_type"].value_or<std::string>("LORA") != "LORA")
        config["peft_type"].reject("only LORA is supported");
    for (const char* key : {"target_parameters", "layer_replication", "alora_invocation_tokens",
                            "trainable_token_indices", "use_bdlora", "arrow_config", "kasa_config"}) {
        if (config[key].is_object() || !config[key].get_items().empty())
            config[key].reject("such adapters are not supported");
    }
    for (const char* key : {"fan_in_fan_out", "lora_bias", "use_qalora"}) {
        if (config[key].value_or(false)) config[key].reject("such adapters are not supported");
    }
    // These initialization methods modify the base weights, which are not saved with the adapter.
    if (const JsonNode init = config["init_lora_weights"]; init.is_string()) {
        for (const char* method : {"pissa", "olora", "corda", "astra", "lora_ga"}) {
            if (init.as<std::string>().starts_with(method))
                init.reject("it must first be saved as a standard LoRA adapter");
        }
    }
    return config;
}

}  // namespace

Tensor transpose_matrix(const Tensor& matrix) {
    const std::vector<float> values = matrix.to_floats();
    const int64_t row_count = matrix.count_rows();
    const int64_t column_count = matrix.count_columns();
    std::vector<float> result(values.size());
    for (int64_t row = 0; row < row_count; ++row) {
        for (int64_t column = 0; column < column_count; ++column)
            result[column * row_count + row] = values[row * column_count + column];
    }
    return make_memory_tensor(matrix.name, BlockType::F32, {row_count, column_count}, std::as_bytes(std::span(result)));
}

PeftAdapter read_peft_adapter(const std::filesystem::path& path) {
    PeftAdapter adapter{read_adapter_config(path), path / "adapter_model.safetensors"};
    if (!is_present(adapter.weight_file))
        throw_error("{} has no adapter_model.safetensors; .bin adapters are not read", path.string());
    classify_adapter_tensors(read_safetensors(adapter.weight_file), adapter);
    if (adapter.lora_modules.empty()) throw_error("{} contains no LoRA matrices", adapter.weight_file.string());
    for (auto& [name, lora] : adapter.lora_modules) {
        if (lora.lora_a.shape.empty() || lora.lora_b.shape.empty())
            throw_error("the adapter has only one of lora_A and lora_B for {}", lora.module);
        lora.scale = compute_lora_scale(adapter.config, lora);
    }
    return adapter;
}

}  // namespace runnel
