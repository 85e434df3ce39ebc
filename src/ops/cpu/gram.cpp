#include "ops/cpu/gram.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"

namespace runnel::cpu {

void GramAccumulator::add_rows(ConstRows x, Rows gram) {
    constexpr int rows_per_slice = 512;  // keeps a block of columns in the L2 cache
    for (int first = 0; first < x.row_count; first += rows_per_slice)
        add_slice(x.slice(first, std::min(rows_per_slice, x.row_count - first)), gram);
}

/// Runs an ordinary matmul with the transpose of `x` as both the weights and the input.
void GramAccumulator::add_slice(ConstRows x, Rows gram) {
    const int tile_count = ceil_div(x.column_count, output_tile_size);
    const int depth = round_up(x.row_count, group_size);
    const PackedShape shape = make_packed_shape(kernels_, BlockType::F32, depth, tile_count);
    const Rows columns = transposed_.resize(tile_count * output_tile_size, depth);
    std::byte* const weights = packed_weights_.reserve(shape.size_bytes());
    packed_input_.reset(InputFormat::Float32, columns.row_count, depth);
    const auto get_block = [&](int column) {
        const int first = column / max_block_rows * max_block_rows;
        return RowBlock{first, std::min(max_block_rows, columns.row_count - first)};
    };

    pool_.parallel_for(columns.row_count / shape.rows_per_panel, [&](int panel, int /*thread*/) {
        const int first = panel * shape.rows_per_panel;
        const Rows rows = columns.slice(first, shape.rows_per_panel);
        std::fill_n(rows.data, rows.size(), 0.0F);
        for (int row = 0; row < x.row_count; ++row) {
            for (int i = first; i < std::min(first + rows.row_count, x.column_count); ++i) columns[i][row] = x[row][i];
        }
        pack_panel(kernels_, shape, reinterpret_cast<const std::byte*>(rows.data), rows.row_count,
                   shape.get_panel(weights, first));
        for (int i = first; i < first + rows.row_count; ++i)
            packed_input_.pack_row(get_block(i), i % max_block_rows, 0, columns[i]);
    });

    pool_.parallel_for(ceil_div(x.column_count, max_block_rows) * tile_count, [&](int task, int /*thread*/) {
        const RowBlock block = get_block(task / tile_count * max_block_rows);
        const int first = task % tile_count * output_tile_size;
        if (first >= block.first_row + block.row_count) return;
        alignas(64) std::array<float, size_t{max_block_rows} * output_tile_size> sums;
        kernels_.get_matmul_kernel(BlockType::F32)
            .multiply({shape.get_panel<const std::byte>(weights, first), packed_input_.data(block),
                       packed_input_.get_group_count(), block.row_count, sums.data()});
        const int column_count = std::min(output_tile_size, x.column_count - first);
        for (int i = 0; i < std::min(block.row_count, x.column_count - block.first_row); ++i) {
            float* const destination = &gram[block.first_row + i][first];
            for (int j = 0; j < column_count; ++j) destination[j] += sums[i * output_tile_size + j];
        }
    });
}

}  // namespace runnel::cpu
