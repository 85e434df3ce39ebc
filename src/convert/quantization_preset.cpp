#include "convert/quantization_preset.h"

#include <array>
#include <cstdlib>
#include <ranges>

#include "base/error.h"
#include "base/format.h"
#include "formats/tensor_names.h"

namespace runnel {
namespace {

constexpr auto quantization_presets = std::to_array<QuantizationPreset>({
    {"F32", BlockType::F32, 0},
    {"F16", BlockType::F16, 1},
    {"BF16", BlockType::BF16, 32},
    {"Q8_0", BlockType::Q8_0, 7},
    {"Q4_0", BlockType::Q4_0, 2},
    {"Q4_K_M", BlockType::Q4_K, 15},
    {"Q5_K_M", BlockType::Q5_K, 17},
    {"Q6_K", BlockType::Q6_K, 18},
});

/// Returns a type with smaller blocks and at least the precision of `type`.
BlockType get_fallback_type(BlockType type) {
    if (type == BlockType::Q4_K) return BlockType::Q5_0;
    if (type == BlockType::Q5_K) return BlockType::Q5_1;
    return type == BlockType::Q6_K ? BlockType::Q8_0 : BlockType::F16;
}

/// Strips the layer prefix and the suffixes from a name: "ffn_down" for "blk.3.ffn_down_exps.weight".
std::string_view get_tensor_role(const Tensor& tensor) {
    std::string_view role = tensor.name;
    if (role.starts_with("blk.")) role.remove_prefix(role.find('.', 4) + 1);
    for (const std::string_view suffix : {".weight", "_exps"}) {
        if (role.ends_with(suffix)) role.remove_suffix(suffix.size());
    }
    return role;
}

/// Returns true for the first and last eighth of the layers that have this tensor, and every third layer between.
bool should_use_more_bits(const Checkpoint& model, const Tensor& tensor) {
    const auto parse_layer_index = [](const Tensor& candidate) {
        return std::strtol(candidate.name.c_str() + candidate.name.find('.') + 1, nullptr, 10);
    };
    int count = 0;
    int index = 0;
    for (const Tensor& other : model.tensors) {
        if (get_tensor_role(other) != get_tensor_role(tensor)) continue;
        ++count;
        if (parse_layer_index(other) < parse_layer_index(tensor)) ++index;
    }
    return index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
}

BlockType choose_matrix_type(const Checkpoint& model, const Tensor& tensor, BlockType main_type) {
    const std::string_view role = get_tensor_role(tensor);
    if (role == "output" || (role == "token_embd" && model.find_tensor("output.weight") == nullptr)) {
        return main_type == BlockType::Q8_0 ? main_type : BlockType::Q6_K;
    }
    if (model.metadata.find<int64_t>("lfm2moe.expert_count") == 8) {  // llama.cpp's Mixtral rule
        if (role == "attn_k" || role == "attn_v") return BlockType::Q8_0;
        if (role == "attn_output" && main_type == BlockType::Q4_K) return BlockType::Q5_K;
    }
    const bool is_mixed = main_type == BlockType::Q4_K || main_type == BlockType::Q5_K;
    const bool is_sensitive = role == "attn_v" || role == "ffn_down";
    return is_mixed && is_sensitive && should_use_more_bits(model, tensor) ? BlockType::Q6_K : main_type;
}

TypeChoice choose_type(const Checkpoint& model, const Tensor& tensor, BlockType main_type) {
    if (is_kept_in_f32(tensor)) return {BlockType::F32};
    if (tensor.name.starts_with("v.patch_embd.weight")) {  // llama.cpp's convolution supports only F16 and F32
        const bool is_f16 = main_type == BlockType::F16 || (is_quantized(main_type) && tensor.type == BlockType::F16);
        return {is_f16 ? BlockType::F16 : BlockType::F32};
    }
    if (!tensor.name.ends_with(".weight")) return {tensor.type};
    if (!is_quantized(main_type)) return {main_type};
    if (tensor.count_rows() == 1) return {tensor.type};

    TypeChoice choice{choose_matrix_type(model, tensor, main_type)};
    while (tensor.count_columns() % get_block_info(choice.type).block_size != 0)
        choice = {get_fallback_type(choice.type), true};
    return choice;
}

}  // namespace

std::vector<std::string> list_quantization_presets() {
    const auto get_name = [](const QuantizationPreset& preset) { return std::string(preset.name); };
    return quantization_presets | std::views::transform(get_name) | std::ranges::to<std::vector>();
}

const QuantizationPreset& find_quantization_preset(std::string_view name) {
    for (const QuantizationPreset& preset : quantization_presets) {
        if (preset.name == name) return preset;
    }
    throw_error("unknown type {}; expected one of {}", name, join_items(list_quantization_presets(), ", "));
}

std::vector<TypeChoice> choose_types(const Checkpoint& model, const QuantizationPreset& preset) {
    const auto choose = [&](const Tensor& tensor) { return choose_type(model, tensor, preset.main_type); };
    return model.tensors | std::views::transform(choose) | std::ranges::to<std::vector>();
}

}  // namespace runnel
