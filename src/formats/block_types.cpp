#include "formats/block_types.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cctype>
#include <utility>

#include "base/error.h"

namespace runnel {
namespace {

constexpr auto supported_types = std::to_array<std::pair<BlockType, BlockInfo>>({
    {BlockType::F32, {"F32", 1, 4}},
    {BlockType::F16, {"F16", 1, 2}},
    {BlockType::BF16, {"BF16", 1, 2}},
    {BlockType::Q4_0, {"Q4_0", 32, 18}},
    {BlockType::Q4_1, {"Q4_1", 32, 20}},
    {BlockType::Q5_0, {"Q5_0", 32, 22}},
    {BlockType::Q5_1, {"Q5_1", 32, 24}},
    {BlockType::Q8_0, {"Q8_0", 32, 34}},
    {BlockType::Q2_K, {"Q2_K", 256, 84}},
    {BlockType::Q3_K, {"Q3_K", 256, 110}},
    {BlockType::Q4_K, {"Q4_K", 256, 144}},
    {BlockType::Q5_K, {"Q5_K", 256, 176}},
    {BlockType::Q6_K, {"Q6_K", 256, 210}},
    {BlockType::IQ1_S, {"IQ1_S", 256, 50}},
    {BlockType::IQ1_M, {"IQ1_M", 256, 56}},
    {BlockType::IQ2_XXS, {"IQ2_XXS", 256, 66}},
    {BlockType::IQ2_XS, {"IQ2_XS", 256, 74}},
    {BlockType::IQ2_S, {"IQ2_S", 256, 82}},
    {BlockType::IQ3_XXS, {"IQ3_XXS", 256, 98}},
    {BlockType::IQ3_S, {"IQ3_S", 256, 110}},
    {BlockType::IQ4_NL, {"IQ4_NL", 32, 18}},
    {BlockType::IQ4_XS, {"IQ4_XS", 256, 136}},
    {BlockType::MXFP4, {"MXFP4", 32, 17}},
    {BlockType::NVFP4, {"NVFP4", 64, 36}},
    {BlockType::TQ1_0, {"TQ1_0", 256, 54}},
    {BlockType::TQ2_0, {"TQ2_0", 256, 66}},
    {BlockType::Q1_0, {"Q1_0", 128, 18}},
    {BlockType::Q2_0, {"Q2_0", 64, 18}},
    {BlockType::I32, {"I32", 1, 4}},
    {BlockType::I64, {"I64", 1, 8}},
});

/// GGUF types that are not used for model weights.
constexpr std::pair<uint32_t, std::string_view> unsupported_types[] = {
    {9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"}, {25, "I16"}, {28, "F64"}};

}  // namespace

const BlockInfo& get_block_info(BlockType type) {
    size_t index = 0;
    while (supported_types.at(index).first != type) ++index;
    return supported_types[index].second;
}

std::optional<BlockType> find_block_type(std::string_view name) {
    const auto is_same_letter = [](unsigned char letter, char upper) { return std::toupper(letter) == upper; };
    for (const auto& [type, info] : supported_types) {
        if (std::equal(name.begin(), name.end(), info.name.begin(), info.name.end(), is_same_letter)) return type;
    }
    return std::nullopt;
}

BlockType to_block_type(uint32_t id, std::string_view tensor_name) {
    for (const auto& [type, info] : supported_types) {
        if (static_cast<uint32_t>(type) == id) return type;
    }
    for (const auto& [known_id, name] : unsupported_types) {
        if (known_id != id) continue;
        throw_error("tensor {} has block type {} (id {}), which is not supported; use a Q4_0, Q4_K_M or Q8_0 file",
                    tensor_name, name, id);
    }
    throw_error("tensor {} has unknown block type {}", tensor_name, id);
}

size_t get_stored_size(BlockType type, int64_t value_count) {
    const BlockInfo& info = get_block_info(type);
    assert(value_count % info.block_size == 0);
    return static_cast<size_t>(value_count / info.block_size) * info.block_bytes;
}

}  // namespace runnel
