#include "ops/cpu/packed_rows.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "ops/cpu/packing.h"

namespace runnel::cpu {

void append_row_blocks(const Kernels& kernels, std::vector<RowBlock>& blocks, RowBlock range, InputFormat format,
                       int column_count) {
    constexpr int tile_multiple = 12;  // a multiple of every instruction set's register tile height
    const int rows_in_budget = kernels.l2_budget_bytes /
                               (ceil_div(column_count, group_size) * static_cast<int>(get_input_group_bytes(format)));
    const int max_rows = std::clamp(rows_in_budget / tile_multiple * tile_multiple, 3 * tile_multiple, max_block_rows);
    for (int blocks_left = ceil_div(range.row_count, max_rows); range.row_count > 0; --blocks_left) {
        const int row_count =
            std::min(round_up(ceil_div(range.row_count, blocks_left), tile_multiple), range.row_count);
        blocks.push_back({range.first_row, row_count, range.stack_index});
        range.first_row += row_count;
        range.row_count -= row_count;
    }
}

void PackedRows::reset(InputFormat format, int row_count, int column_count) {
    format_ = format;
    group_count_ = ceil_div(column_count, group_size);
    group_bytes_ = get_input_group_bytes(format);
    data_ = storage_.reserve(group_bytes_ * group_count_ * row_count);
}

void PackedRows::pack_row(const RowBlock& block, int row, int first_group, std::span<const float> values) {
    const auto pack_groups = [&](const float* source, int group, int group_count) {
        kernels_.pack_input(format_, source, group_count, data(block) + group_bytes_ * (group * block.row_count + row),
                            block.row_count);
    };
    const int full_group_count = static_cast<int>(values.size() / group_size);
    pack_groups(values.data(), first_group, full_group_count);
    if (values.size() % group_size == 0) return;
    std::array<float, group_size> padded{};
    std::ranges::copy(values.last(values.size() % group_size), padded.begin());
    pack_groups(padded.data(), first_group + full_group_count, 1);
}

}  // namespace runnel::cpu
