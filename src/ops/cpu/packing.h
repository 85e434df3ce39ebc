#pragma once

// The memory layout of weights and activations for the CPU kernels.
//
// A matrix is split into panels of rows, two vectors wide. A panel is stored by column group with its rows interleaved,
// so that each 32-bit lane holds four consecutive weights of one row. A kernel broadcasts four activations to all
// lanes, and each lane accumulates its own output. There are no horizontal sums, and the summation order does not
// depend on the number of activation rows.
//
// A core reads several sequential streams much faster than one. The scales of all panels therefore form one stream, and
// the 32-bit code words are distributed round-robin over about four more.

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/block_types.h"
#include "ops/weights.h"

namespace runnel::cpu {

/// The number of columns that share an activation scale. Matrices are zero-padded to a multiple of this value.
constexpr int group_size = 32;
static_assert(output_tile_size == group_size, "an output tile forms one input group of the next matmul");

/// A group of activations quantized to 8 bits: value i is scale * codes[i].
struct Int8Group {
    int8_t codes[group_size];
    float scale;
    float minus_8_sum;     ///< -8 * the sum of the values: the correction for a zero point of 8
    int32_t half_bias[2];  ///< -32 * the sum of each 16 codes, in the instruction set's partial sum format
};

/// A group of activations quantized to 16 bits. Every four codes are ordered 0, 2, 1, 3, to match the even and then the
/// odd bytes of a 32-bit word of weights.
struct Int16Group {
    int16_t codes[group_size];
    float scale;
};

constexpr int get_int16_index(int column) {
    return (column & ~3) | (column & 1) << 1 | (column & 2) >> 1;
}

/// The largest L2 norms of an int16 group before rounding. By Cauchy-Schwarz, a dot product then stays below 2^31.
constexpr float max_int16_input_norm = 32760;
constexpr float max_int16_weight_norm = 65500;

/// The format of a matmul's input groups: 32 floats, an Int16Group or an Int8Group.
enum class InputFormat { Float32, Int16, Int8 };
constexpr int input_format_count = 3;

constexpr size_t get_input_group_bytes(InputFormat format) {
    return format == InputFormat::Float32 ? sizeof(float) * group_size
           : format == InputFormat::Int16 ? sizeof(Int16Group)
                                          : sizeof(Int8Group);
}

enum class FactorLayout { None, PerGroup, PerHalf };
/// The width of a Codebook's values, for types that store codebook indices. Float4 values have a magnitude up to 12.
enum class CodeTable { None, Float4, SixBits, SevenBits, EightBits };

/// The packed layout of a quantized type; types with equal layouts share kernels. A block is 256 columns if it has
/// factors, and one group otherwise. It stores a scale, an optional minimum and optional per-group factors, 16 bits
/// each, and `bits` code words per group. Each field is stored for all rows of the panel before the next field. 16-bit
/// codes have only one float scale per row.
struct PackedFormat {
    int bits;
    int zero_point;  ///< the stored code that represents 0
    bool has_minimum = false;
    FactorLayout factors = FactorLayout::None;
    CodeTable table = CodeTable::None;

    constexpr int get_groups_per_block() const { return factors == FactorLayout::None ? 1 : 8; }
    constexpr int get_row_scale_bytes() const { return bits == 16 ? sizeof(float) : 0; }
    constexpr int get_header_bytes() const { return bits == 16 ? 0 : has_minimum ? 4 : 2; }
    constexpr int get_factor_bytes() const { return factors == FactorLayout::None ? 0 : 2; }
    constexpr int count_code_streams() const { return bits % 4 == 0 ? 4 : bits == 6 ? 3 : bits; }

    /// Codes are split into a plane of 8, 4 or 2 low bits and a plane of the remaining bits. In a plane of n bits, the
    /// codes of columns 4j to 4j + 3 are in the four bytes of word j % n, starting at bit n * (j / n).
    constexpr int count_low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
    constexpr int count_high_bits() const { return bits - count_low_bits(); }
};

/// Applies only to types that are multiplied as integers. A float panel is stored column by column.
constexpr PackedFormat get_packed_format(BlockType type) {
    using enum BlockType;
    if (type == F16 || type == BF16) return {16, 0};
    if (type == Q1_0 || type == Q2_0 || type == TQ1_0 || type == TQ2_0) return {2, 1};
    if (type == Q4_0) return {4, 8};
    if (type == Q4_1) return {4, 0, true};
    if (type == Q5_0) return {5, 16};
    if (type == Q5_1) return {5, 0, true};
    if (type == Q8_0) return {8, 0};
    if (type == Q2_K) return {2, 0, true, FactorLayout::PerHalf};
    if (type == Q3_K) return {3, 4, false, FactorLayout::PerHalf};
    if (type == Q4_K) return {4, 0, true, FactorLayout::PerGroup};
    if (type == Q5_K) return {5, 0, true, FactorLayout::PerGroup};
    if (type == Q6_K) return {6, 32, false, FactorLayout::PerHalf};
    if (type == IQ1_S || type == IQ1_M || type == IQ2_XXS || type == IQ2_XS || type == IQ2_S)
        return {3, 0, false, FactorLayout::PerHalf, CodeTable::SevenBits};
    if (type == IQ3_XXS || type == IQ3_S) return {4, 0, false, FactorLayout::PerHalf, CodeTable::SixBits};
    if (type == IQ4_NL) return {4, 0, false, FactorLayout::None, CodeTable::EightBits};
    if (type == IQ4_XS) return {4, 0, false, FactorLayout::PerGroup, CodeTable::EightBits};
    if (type == MXFP4) return {4, 0, false, FactorLayout::None, CodeTable::Float4};  // the scale is a bfloat16
    return {0, 0};
}

/// The start of a panel. Panels are consecutive in each stream. Float weights use only the first code stream.
template <typename Byte>
struct BasicPanel {
    Byte* scales;
    Byte* codes;
    size_t stream_stride;  ///< bytes between consecutive code streams
};

using Panel = BasicPanel<const std::byte>;

/// The packed layout of a matrix, or of a stack of matrices, for one instruction set.
class PackedShape {
public:
    PackedShape(BlockType block_type, InputFormat format, int input_count, int panel_height, int64_t tile_count);

    size_t size_bytes() const { return scale_stream_bytes_ + stream_count_ * code_stream_bytes_; }

    template <typename Byte>
    BasicPanel<Byte> get_panel(Byte* matrix, int64_t first_row) const {
        return {matrix + first_row * row_scale_bytes_, matrix + scale_stream_bytes_ + first_row * row_code_bytes_,
                code_stream_bytes_};
    }

    const BlockType type;
    const InputFormat input_format;
    const int column_count;  ///< before padding
    const int rows_per_panel;

private:
    int stream_count_ = 1;
    size_t row_scale_bytes_ = 0;
    size_t row_code_bytes_;  ///< per stream
    size_t scale_stream_bytes_;
    size_t code_stream_bytes_;
};

struct Kernels;

/// Packs `row_count` <= shape.rows_per_panel rows from their file format into a zeroed panel.
void pack_panel(const Kernels& kernels, const PackedShape& shape, const std::byte* rows, int row_count,
                BasicPanel<std::byte> panel);

void dequantize_row(const PackedShape& shape, const std::byte* matrix, int row, std::span<float> out);

}  // namespace runnel::cpu
