#include "formats/finite.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "formats/block_layouts.h"

namespace runnel {
namespace {

/// Locates the 16-bit words of a block that contain floating-point exponents.
struct ExponentFields {
    size_t offset = 0;
    int word_count = 1;
    uint16_t mask = 0x7C00;
};

ExponentFields get_exponent_fields(BlockType type) {
    switch (type) {
        case BlockType::F32:
            return {.offset = 2, .mask = 0x7F80};
        case BlockType::BF16:
            return {.mask = 0x7F80};
        case BlockType::Q4_1:
        case BlockType::Q5_1:
        case BlockType::Q4_K:
        case BlockType::Q5_K:
            return {.word_count = 2};
        case BlockType::Q2_K:
            return {offsetof(layout::Q2K, scale), 2};
        case BlockType::Q3_K:
            return {offsetof(layout::Q3K, scale)};
        case BlockType::Q6_K:
            return {offsetof(layout::Q6K, scale)};
        case BlockType::TQ1_0:
            return {offsetof(layout::Tq10, scale)};
        case BlockType::TQ2_0:
            return {offsetof(layout::Tq20, scale)};
        case BlockType::IQ1_M:  // the scale is split across four words; the last has the high exponent bits
            return {offsetof(layout::Iq1M, scales) + 6, 1, 0x7000};
        case BlockType::MXFP4:  // an exponent of 252 or more can overflow
            return {.mask = 0x00FC};
        case BlockType::NVFP4:
        case BlockType::I32:
        case BlockType::I64:
            return {.word_count = 0};
        default:
            return {};
    }
}

/// Returns true if any word has all bits of `mask` set. Always inlined, so that a constant `stride` vectorizes.
[[gnu::always_inline]] inline bool has_max_exponent(const std::byte* words, size_t count, size_t stride,
                                                    uint16_t mask) {
    uint16_t found = 0;
    for (size_t i = 0; i < count; ++i) {
        uint16_t word = 0;
        std::memcpy(&word, words + i * stride, sizeof word);
        found |= (word & mask) == mask ? 1 : 0;
    }
    return found != 0;
}

bool may_be_non_finite(BlockType type, std::span<const std::byte> blocks) {
    const auto [offset, word_count, mask] = get_exponent_fields(type);
    const size_t stride = get_block_info(type).block_bytes;
    if (stride == 2) return has_max_exponent(blocks.data(), blocks.size() / 2, 2, mask);
    for (int i = 0; i < word_count; ++i) {
        if (has_max_exponent(blocks.data() + offset + 2 * i, blocks.size() / stride, stride, mask)) return true;
    }
    return false;
}

}  // namespace

void check_finite(const Tensor& tensor, int64_t first_row, std::span<const float> values) {
    const auto invalid = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
    if (invalid == values.end()) return;
    const int64_t index = invalid - values.begin();
    throw_error("tensor {} contains {} at row {}, column {}; the weights are corrupt, or their training diverged",
                tensor.name, std::isnan(*invalid) ? "NaN" : "an infinite value",
                first_row + index / tensor.count_columns(), index % tensor.count_columns());
}

Tensor add_finite_check(const Tensor& tensor) {
    Tensor checked = tensor;
    checked.read_rows = [tensor](int64_t first_row, int64_t row_count, std::byte* out) {
        tensor.read_rows(first_row, row_count, out);
        if (!may_be_non_finite(tensor.type, {out, row_count * tensor.get_row_bytes()})) return;
        std::vector<float> values(row_count * tensor.count_columns());
        dequantize(tensor.type, out, values);
        check_finite(tensor, first_row, values);
    };
    return checked;
}

}  // namespace runnel
