#include "ops/cpu/packing.h"

#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/half.h"
#include "formats/codebook.h"
#include "ops/cpu/kernels.h"

namespace runnel::cpu {
namespace {

/// Iterates over one row's fields in a panel. Each field is stored for all rows of the panel in sequence, and the next
/// field is in the next stream.
template <typename Byte>
class RowCursor {
public:
    RowCursor(Byte* start, int row_count, int row, int stream_count = 1, size_t stream_stride = 0)
        : field_(start), row_count_(row_count), row_(row), stream_count_(stream_count), stream_stride_(stream_stride) {}

    template <typename T>
    void write(T value) {
        std::memcpy(advance(sizeof value), &value, sizeof value);
    }

    template <typename T>
    T read() {
        T value;
        std::memcpy(&value, advance(sizeof value), sizeof value);
        return value;
    }

private:
    Byte* advance(size_t size) {
        Byte* const address = field_ + stream_ * stream_stride_ + size * row_;
        if (++stream_ == stream_count_) {
            stream_ = 0;
            field_ += size * row_count_;
        }
        return address;
    }

    Byte* field_;
    int row_count_;
    int row_;
    int stream_count_;
    size_t stream_stride_;
    int stream_ = 0;
};

template <typename Byte>
struct RowFields {
    RowFields(const PackedShape& shape, BasicPanel<Byte> panel, int row)
        : scales(panel.scales, shape.rows_per_panel, row),
          codes(panel.codes, shape.rows_per_panel, row,
                shape.input_format == InputFormat::Float32 ? 1 : get_packed_format(shape.type).count_code_streams(),
                panel.stream_stride) {}

    RowCursor<Byte> scales;
    RowCursor<Byte> codes;
};

using RowWriter = RowCursor<std::byte>;
using RowReader = RowCursor<const std::byte>;
using CodeWords = std::array<uint32_t, group_size / 4>;  // one byte per code

template <BlockType Type>
constexpr int code_stream_count = get_packed_format(Type).count_code_streams();

constexpr uint32_t broadcast_byte(uint32_t byte) {
    return byte * 0x01010101U;
}

template <int Bits>
void write_plane(RowWriter& out, const CodeWords& codes, int from_bit) {
    for (int word = 0; word < Bits; ++word) {
        uint32_t packed = 0;
        for (int j = word; j < 8; j += Bits)
            packed |= (codes[j] >> from_bit & broadcast_byte((1U << Bits) - 1)) << Bits * (j / Bits);
        out.write(packed);
    }
}

void write_plane(RowWriter& out, const CodeWords& codes, int bits, int from_bit) {
    if (bits == 1) write_plane<1>(out, codes, from_bit);
    if (bits == 2) write_plane<2>(out, codes, from_bit);
    if (bits == 4) write_plane<4>(out, codes, from_bit);
    if (bits == 8) write_plane<8>(out, codes, from_bit);
}

void read_plane(RowReader& in, CodeWords& codes, int bits, int to_bit) {
    for (int word = 0; word < bits; ++word) {
        auto packed = in.read<uint32_t>();
        for (int j = word; j < 8; j += bits, packed >>= bits)
            codes[j] |= (packed & broadcast_byte((1U << bits) - 1)) << to_bit;
    }
}

/// Returns two bytes. PerGroup: the scale factor and the minimum factor. PerHalf: the two scale factors, each with the
/// minimum factor, if any, in its high nibble.
uint16_t pack_factors(const PackedFormat& packing, const UnpackedGroup& group) {
    std::array<uint8_t, 2> bytes{uint8_t(group.scale_factor[0]), uint8_t(group.minimum_factor[0])};
    if (packing.factors == FactorLayout::PerHalf) {
        for (int half = 0; half < 2; ++half)
            bytes[half] = group.scale_factor[half] | (packing.has_minimum ? group.minimum_factor[half] << 4 : 0);
    }
    return bytes[0] | bytes[1] << 8;
}

/// Returns the scale factor and the minimum factor of one half of a group.
std::pair<int, int> unpack_factors(const PackedFormat& packing, uint16_t factors, int half) {
    if (packing.factors == FactorLayout::None) return {1, 1};
    if (packing.factors == FactorLayout::PerGroup) return {static_cast<int8_t>(factors), factors >> 8};
    const int byte = factors >> 8 * half & 0xFF;
    return packing.has_minimum ? std::pair(byte & 15, byte >> 4) : std::pair(int{static_cast<int8_t>(byte)}, 0);
}

void pack_groups(const PackedFormat& packing, std::span<const UnpackedGroup> groups, RowFields<std::byte> out) {
    for (size_t g = 0; g < groups.size(); ++g) {
        const UnpackedGroup& group = groups[g];
        if (packing.factors == FactorLayout::None || g % 8 == 0) {
            const bool is_bfloat = packing.table == CodeTable::Float4;
            out.scales.write(is_bfloat ? float_to_bfloat(group.scale) : float_to_half(group.scale));
            if (packing.has_minimum) out.scales.write(float_to_half(group.minimum));
        }
        if (packing.factors != FactorLayout::None) out.scales.write(pack_factors(packing, group));
        std::array<uint8_t, group_size> stored{};
        for (int i = 0; i < group_size; ++i) stored[i] = group.code[i] + packing.zero_point;
        const auto words = std::bit_cast<CodeWords>(stored);
        write_plane(out.codes, words, packing.count_low_bits(), 0);
        write_plane(out.codes, words, packing.count_high_bits(), packing.count_low_bits());
    }
}

/// Packs types that need no conversion: blocks of `ScaleCount` F16 scales and `CodeCount` values of type Code. The
/// outer loop is over blocks, so that each cache line of the panel is written at once.
template <int ScaleCount, typename Code, int CodeCount, int StreamCount>
void interleave_rows(const std::byte* rows, size_t row_bytes, int row_count, int height, BasicPanel<std::byte> panel) {
    for (size_t offset = 0; offset < row_bytes; offset += sizeof(Half) * ScaleCount + sizeof(Code) * CodeCount) {
        for (int row = 0; row < row_count; ++row) {
            RowReader in(rows + row * row_bytes + offset, 1, 0);
            if constexpr (ScaleCount > 0) RowWriter(panel.scales, height, row).write(in.read<Half>());
            RowWriter out(panel.codes, height, row, StreamCount, panel.stream_stride);
            for (int i = 0; i < CodeCount; ++i) out.write(in.read<Code>());
        }
        panel.scales += sizeof(Half) * ScaleCount * height;
        panel.codes += sizeof(Code) * CodeCount / StreamCount * height;
    }
}

void pack_int16_rows(const Kernels& kernels, const PackedShape& shape, const std::byte* rows, int row_count,
                     BasicPanel<std::byte> panel) {
    const size_t row_bytes = get_stored_size(shape.type, shape.column_count);
    const int padded_count = round_up(shape.column_count, group_size);
    std::vector<int16_t> codes(size_t{1} * padded_count * row_count);
    for (int row = 0; row < row_count; ++row) {
        int16_t* const values = &codes[size_t{1} * row * padded_count];
        std::memcpy(values, rows + row * row_bytes, row_bytes);
        RowWriter(panel.scales, shape.rows_per_panel, row)
            .write(kernels.quantize_row_int16(shape.type, values, padded_count / group_size));
    }
    const auto* const bytes = reinterpret_cast<const std::byte*>(codes.data());
    interleave_rows<0, uint32_t, 4, code_stream_count<BlockType::F16>>(bytes, sizeof(int16_t) * padded_count, row_count,
                                                                       shape.rows_per_panel, panel);
}

void unpack_int16_row(RowFields<const std::byte> in, std::span<float> out) {
    const auto scale = in.scales.read<float>();
    for (size_t first = 0; first < out.size(); first += 4) {
        const auto codes =
            std::bit_cast<std::array<int16_t, 4>>(std::array{in.codes.read<uint32_t>(), in.codes.read<uint32_t>()});
        for (int i = 0; i < 4 && first + i < out.size(); ++i) out[first + i] = scale * codes[get_int16_index(i)];
    }
}

void unpack_quantized_row(BlockType type, RowFields<const std::byte> in, std::span<float> out) {
    const PackedFormat packing = get_packed_format(type);
    const std::optional<Codebook> codebook = find_codebook(type);
    float scale = 0;
    float minimum = 0;
    for (size_t g = 0; g < out.size() / group_size; ++g) {
        if (g % packing.get_groups_per_block() == 0) {
            const auto stored = in.scales.read<uint16_t>();
            scale = packing.table == CodeTable::Float4 ? bfloat_to_float(stored) : half_to_float(stored);
            if (codebook) scale *= codebook->unit;
            if (packing.has_minimum) minimum = half_to_float(in.scales.read<Half>());
        }
        const uint16_t factors = packing.factors == FactorLayout::None ? 0 : in.scales.read<uint16_t>();
        CodeWords words{};
        read_plane(in.codes, words, packing.count_low_bits(), 0);
        read_plane(in.codes, words, packing.count_high_bits(), packing.count_low_bits());
        const auto stored = std::bit_cast<std::array<uint8_t, group_size>>(words);
        for (int half = 0; half < 2; ++half) {
            const auto [scale_factor, minimum_factor] = unpack_factors(packing, factors, half);
            for (int i = 16 * half; i < 16 * half + 16; ++i) {
                const int code =
                    codebook ? int{codebook->codes[stored[i]]} : static_cast<int8_t>(stored[i]) - packing.zero_point;
                out[g * group_size + i] = scale * scale_factor * code - minimum * minimum_factor;
            }
        }
    }
}

}  // namespace

PackedShape::PackedShape(BlockType block_type, InputFormat format, int input_count, int panel_height,
                         int64_t tile_count)
    : type(block_type), input_format(format), column_count(input_count), rows_per_panel(panel_height) {
    const size_t group_count = ceil_div(column_count, group_size);
    if (input_format == InputFormat::Float32) {
        row_code_bytes_ = get_stored_size(type, round_up(column_count, group_size));
    } else {
        const PackedFormat packing = get_packed_format(type);
        stream_count_ = packing.count_code_streams();
        row_scale_bytes_ = packing.get_row_scale_bytes() +
                           group_count / packing.get_groups_per_block() * packing.get_header_bytes() +
                           group_count * packing.get_factor_bytes();
        row_code_bytes_ = group_count * sizeof(uint32_t) * packing.bits / stream_count_;
    }
    scale_stream_bytes_ = row_scale_bytes_ * output_tile_size * tile_count;
    code_stream_bytes_ = row_code_bytes_ * output_tile_size * tile_count;
    // Streams that are a multiple of the page size apart would compete for the same cache sets.
    if (stream_count_ > 1 && code_stream_bytes_ >= 1 << 16) code_stream_bytes_ += 17 * 64;
}

void pack_panel(const Kernels& kernels, const PackedShape& shape, const std::byte* rows, int row_count,
                BasicPanel<std::byte> panel) {
    using enum BlockType;
    const size_t row_bytes = get_stored_size(shape.type, shape.column_count);
    const int height = shape.rows_per_panel;
    if (shape.type == F32) return interleave_rows<0, float, 1, 1>(rows, row_bytes, row_count, height, panel);
    if (shape.type == F16 || shape.type == BF16) {
        if (shape.input_format == InputFormat::Int16) return pack_int16_rows(kernels, shape, rows, row_count, panel);
        if (shape.column_count % 8 != 0)
            return interleave_rows<0, Half, 1, 1>(rows, row_bytes, row_count, height, panel);
        return interleave_rows<0, Half, 8, 1>(rows, row_bytes, row_count, height, panel);
    }
    if (shape.type == Q4_0)
        return interleave_rows<1, uint32_t, 4, code_stream_count<Q4_0>>(rows, row_bytes, row_count, height, panel);
    if (shape.type == Q8_0)
        return interleave_rows<1, uint32_t, 8, code_stream_count<Q8_0>>(rows, row_bytes, row_count, height, panel);
    std::vector<UnpackedGroup> groups(shape.column_count / group_size);
    for (int row = 0; row < row_count; ++row) {
        unpack_raw_groups(shape.type, rows + row * row_bytes, groups);
        pack_groups(get_packed_format(shape.type), groups, {shape, panel, row});
    }
}

void dequantize_row(const PackedShape& shape, const std::byte* matrix, int row, std::span<float> out) {
    const int row_in_panel = row % shape.rows_per_panel;
    RowFields in(shape, shape.get_panel(matrix, row - row_in_panel), row_in_panel);
    if (is_quantized(shape.type)) return unpack_quantized_row(shape.type, in, out);
    if (shape.input_format == InputFormat::Int16) return unpack_int16_row(in, out);
    for (float& value : out) {
        value = shape.type == BlockType::F32   ? in.codes.read<float>()
                : shape.type == BlockType::F16 ? half_to_float(in.codes.read<Half>())
                                               : bfloat_to_float(in.codes.read<uint16_t>());
    }
}

}  // namespace runnel::cpu
