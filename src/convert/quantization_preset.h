#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint.h"

namespace runnel {

/// A named mix such as Q4_K_M: `main_type` for most matrices, with llama.cpp's per-tensor exceptions.
struct QuantizationPreset {
    std::string_view name;
    BlockType main_type;
    uint32_t file_type;  ///< the value of general.file_type
};

std::vector<std::string> list_quantization_presets();

/// Throws Error if `name` is not in list_quantization_presets().
const QuantizationPreset& find_quantization_preset(std::string_view name);

struct TypeChoice {
    BlockType type;
    bool is_fallback = false;  ///< the row length is not a multiple of the preset's block size
};

/// Returns the output type of each tensor of `model`.
std::vector<TypeChoice> choose_types(const Checkpoint& model, const QuantizationPreset& preset);

}  // namespace runnel
