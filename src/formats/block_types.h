#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace runnel {

/// The storage type of a tensor's values. The enumerator values are the GGUF type IDs.
enum class BlockType : uint32_t {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    I32 = 26,
    I64 = 27,
    IQ1_M = 29,
    BF16 = 30,
    TQ1_0 = 34,
    TQ2_0 = 35,
    MXFP4 = 39,
    NVFP4 = 40,
    Q1_0 = 41,
    Q2_0 = 42,
};

struct BlockInfo {
    std::string_view name;
    int block_size;  ///< values per block
    int block_bytes;
};

const BlockInfo& get_block_info(BlockType type);

/// Returns the type with this `name`, compared case-insensitively.
std::optional<BlockType> find_block_type(std::string_view name);

/// Returns the type with this GGUF `id`. Throws Error, naming `tensor_name`, if the type is unsupported.
BlockType to_block_type(uint32_t id, std::string_view tensor_name);

inline bool is_quantized(BlockType type) {
    return get_block_info(type).block_size > 1;
}

/// Returns the bytes that `value_count` values occupy. `value_count` must be a multiple of the block size.
size_t get_stored_size(BlockType type, int64_t value_count);

/// Decodes out.size() values, which must be a multiple of the block size. `blocks` need not be aligned.
void dequantize(BlockType type, const std::byte* blocks, std::span<float> out);

/// Common form of 32 values of any quantized type except NVFP4, with the block's original factors. Value i is
/// scale * scale_factor[i / 16] * code[i] - minimum * minimum_factor[i / 16].
struct UnpackedGroup {
    int8_t code[32];
    float scale;
    float minimum;           ///< 0 if the type has none; negated for Q4_1 and Q5_1, which add the minimum
    int8_t scale_factor[2];  ///< 1 unless the block has per-group factors
    int8_t minimum_factor[2];
};

/// Unpacks complete blocks of a quantized type into out.size() groups. Codes are signed (Q4_0: -8 to 7) for types
/// without a stored minimum, and start at 0 (Q4_K: 0 to 15) for the others.
void unpack_groups(BlockType type, const std::byte* blocks, std::span<UnpackedGroup> out);

/// Variant of unpack_groups that skips the Codebook: codes are codebook indices, and scales exclude Codebook::unit.
void unpack_raw_groups(BlockType type, const std::byte* blocks, std::span<UnpackedGroup> out);

/// Returns the maximum absolute value, or NaN if any value is NaN.
float find_max_abs(std::span<const float> values);

/// Encodes `values`, whose size must be a multiple of the block size. Throws Error if `type` is read-only.
void quantize(BlockType type, std::span<const float> values, std::byte* blocks);

}  // namespace runnel
