#pragma once

#include <format>

#include "base/error.h"
#include "base/json_node.h"
#include "formats/tensor_names.h"

// Validation of a Hugging Face config.json. Needs no weights, so a download can check the model first.

namespace runnel {

struct HfArchitecture {
    ModelFamily family = ModelFamily::Lfm2;  ///< family of the text model or drafter
    bool has_vision = false;
    bool is_headless = false;  ///< true if the model outputs embeddings instead of logits
    bool is_bidirectional = false;
};

/// Returns true if `config` has "architectures" or "model_type".
bool has_architecture(const JsonNode& config);

/// Throws Error if the model class or a setting is unsupported.
HfArchitecture read_architecture(const JsonNode& config);

/// The result is only a hint: merging an adapter into 16-bit weights keeps the setting, so check the tensors too.
bool has_quantization_config(const JsonNode& config);

/// Returns the config of the text model or drafter, which may be nested in `config`.
JsonNode select_text_config(const JsonNode& config, bool has_vision);

/// Looks up `key` in dflash_config, then at the top level, then in transformer_layer_config.
JsonNode find_drafter_setting(const JsonNode& config, std::string_view key);

/// Throws Error if `setting` is present and differs from `expected`. Used for settings that GGUF cannot represent.
template <typename T>
void require_value(const JsonNode& setting, const T& expected) {
    if (setting.value_or(expected) != expected) setting.reject(std::format("only {} is supported", expected));
}

}  // namespace runnel
