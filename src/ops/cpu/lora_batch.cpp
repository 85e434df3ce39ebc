#include "ops/cpu/lora_batch.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/format.h"
#include "base/half.h"
#include "formats/finite.h"
#include "ops/cpu/packing.h"

namespace runnel::cpu {
namespace {

/// Returns the packed index of lora_a[k][column]; see LoraShrinkArgs.
size_t get_lora_a_index(size_t k, size_t column, int column_count) {
    const size_t start = k / rank_block_size * rank_block_size * round_up(column_count, group_size);
    return start + (column / group_size * rank_block_size + k % rank_block_size) * group_size + column % group_size;
}

/// Returns the packed index of lora_b[output][k]; see LoraExpandArgs.
size_t get_lora_b_index(size_t output, size_t k, int rank) {
    return (output / output_tile_size * rank + k) * output_tile_size + output % output_tile_size;
}

/// Stores each value as F16 at get_index(row, column). LoRA weights are often too small for F16's precision, so they
/// are multiplied by a power of two that moves them to the top of its range, and `scale` is divided by the same.
template <typename GetIndex>
const Half* pack_lora_matrix(Arena& arena, const Tensor& tensor, size_t size, float& scale, const GetIndex& get_index) {
    const std::vector<float> values = tensor.to_floats();
    check_finite(tensor, 0, values);
    float max_magnitude = 0;
    for (const float value : values) max_magnitude = std::max(max_magnitude, std::abs(value));
    const int shift = max_magnitude < 0x1p-40F ? 0 : 14 - std::ilogb(max_magnitude);
    scale = std::ldexp(scale, -shift);
    const float multiplier = std::ldexp(1.0F, shift);
    auto* const packed = reinterpret_cast<Half*>(arena.allocate(size * sizeof(Half)));  // zero-filled
    const size_t column_count = tensor.count_columns();
    for (size_t i = 0; i < values.size(); ++i)
        packed[get_index(i / column_count, i % column_count)] = float_to_half(multiplier * values[i]);
    return packed;
}

}  // namespace

LoraWeights pack_lora(Arena& arena, const Tensor& lora_a, const Tensor& lora_b, float scale) {
    const int column_count = static_cast<int>(lora_a.count_columns());
    const int rank = round_up(static_cast<int>(lora_a.count_rows()), rank_block_size);
    LoraWeights lora{.rank = rank, .scale = scale};
    const auto get_a_index = [&](size_t k, size_t column) { return get_lora_a_index(k, column, column_count); };
    const auto get_b_index = [&](size_t output, size_t k) { return get_lora_b_index(output, k, rank); };
    const size_t a_size = size_t{1} * rank * round_up(column_count, group_size);
    const size_t b_size = rank * round_up<size_t>(lora_b.count_rows(), output_tile_size);
    lora.lora_a = pack_lora_matrix(arena, lora_a, a_size, lora.scale, get_a_index);
    lora.lora_b = pack_lora_matrix(arena, lora_b, b_size, lora.scale, get_b_index);
    if (!std::isfinite(lora.scale))
        throw_error("tensor {} is not finite after scaling by {}", lora_b.name, format_float(scale));
    return lora;
}

void LoraBatch::set_slices(std::span<const SequenceSlice> slices) {
    slices_.clear();
    const auto has_lora_rows = [](const SequenceSlice& slice) {
        return slice.row_count > 0 && !slice.adapter_scales.empty();
    };
    std::ranges::copy_if(slices, std::back_inserter(slices_), has_lora_rows);
}

void LoraBatch::build_terms(std::span<const Matrix* const> matrices) {
    terms_.clear();
    size_t element_count = 0;
    for (const Matrix* const matrix : matrices) {
        if (matrix == nullptr) continue;
        for (const LoraWeights& lora : matrix->loras) {
            for (const SequenceSlice& slice : slices_) {
                const float scale = lora.scale * slice.adapter_scales[lora.adapter_index];
                if (scale == 0) continue;
                element_count += size_t{1} * slice.row_count * lora.rank;
                Term* const last = terms_.empty() ? nullptr : &terms_.back();
                if (last != nullptr && last->lora == &lora && last->scale == scale &&
                    last->first_row + last->row_count == slice.first_row) {
                    last->row_count += slice.row_count;
                } else {
                    terms_.push_back({&lora, matrix, slice.first_row, slice.row_count, scale});
                }
            }
        }
    }
    float* next = reduced_.reserve(element_count);
    for (Term& term : terms_) {
        term.reduced = next;
        next += size_t{1} * term.row_count * term.lora->rank;
    }
}

void LoraBatch::shrink(ConstRows x, std::span<const Matrix* const> matrices) {
    constexpr int rows_per_task = 16;
    build_terms(matrices);
    if (terms_.empty()) return;
    tasks_.clear();
    for (const Term& term : terms_) {
        const int rank = term.lora->rank;
        for (int row = 0; row < term.row_count; row += rows_per_task) {
            for (int k = 0; k < rank; k += rank_block_size) {
                tasks_.push_back({.weights = term.lora->lora_a + get_lora_a_index(k, 0, x.column_count),
                                  .input = x[term.first_row + row].data(),
                                  .row_count = std::min(rows_per_task, term.row_count - row),
                                  .column_count = x.column_count,
                                  .rank = rank,
                                  .scale = term.scale,
                                  .reduced = term.reduced + size_t{1} * row * rank + k});
            }
        }
    }
    pool_.parallel_for(static_cast<int>(tasks_.size()),
                       [&](int i, int /*thread*/) { kernels_.shrink_lora(tasks_[i]); });
}

void LoraBatch::shrink(std::span<const TokenId> ids, const Matrix& table) {
    build_terms(std::array{&table});
    for (const Term& term : terms_) {
        float* next = term.reduced;
        for (const TokenId id : ids.subspan(term.first_row, term.row_count)) {
            for (int k = 0; k < term.lora->rank; ++k)
                *next++ = term.scale * half_to_float(term.lora->lora_a[get_lora_a_index(k, id, table.row_count)]);
        }
    }
}

void LoraBatch::expand_and_add(const Matrix& matrix, int output_tile, const RowBlock& block, float* sums) const {
    for (const Term& term : terms_) {
        const int first = std::max(term.first_row, block.first_row);
        const int end = std::min(term.first_row + term.row_count, block.first_row + block.row_count);
        if (term.matrix != &matrix || first >= end) continue;
        const int rank = term.lora->rank;
        kernels_.expand_lora(
            {.weights = term.lora->lora_b + get_lora_b_index(size_t{1} * output_tile * output_tile_size, 0, rank),
             .reduced = term.reduced + size_t{1} * (first - term.first_row) * rank,
             .row_count = end - first,
             .rank = rank,
             .sums = sums + (first - block.first_row) * output_tile_size});
    }
}

}  // namespace runnel::cpu
