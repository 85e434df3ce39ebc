#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "base/json_node.h"
#include "formats/tensor.h"

namespace runnel {

/// The adapter tensors of one module, whose weight W becomes W + scale * lora_b * lora_a.
struct LoraModule {
    std::string module;               ///< the module name that PEFT's patterns match
    Tensor lora_a;                    ///< `rank` rows of the input size
    Tensor lora_b;                    ///< one row of `rank` values per output
    std::optional<Tensor> magnitude;  ///< DoRA: the L2 norm of each merged row
    float scale = 1;
};

/// A LoRA adapter in PEFT format. The maps are keyed by normalize_hf_name of the base model's tensor.
struct PeftAdapter {
    JsonNode config;
    std::filesystem::path weight_file;
    std::map<std::string, LoraModule> lora_modules;
    std::map<std::string, Tensor> base_layers;      ///< base weights, saved in case they were resized before training
    std::map<std::string, Tensor> trained_weights;  ///< modules_to_save and biases

    bool has_update(const std::string& name) const {
        return lora_modules.contains(name) || trained_weights.contains(name);
    }
};

/// Throws Error if the directory is incomplete or uses a PEFT method that PeftAdapter cannot represent.
PeftAdapter read_peft_adapter(const std::filesystem::path& path);

/// Returns the transpose as an in-memory F32 tensor.
Tensor transpose_matrix(const Tensor& matrix);

}  // namespace runnel
