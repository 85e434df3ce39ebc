// Matmul: splits the work into tasks, and applies the epilogue to each output tile while its sums are in cache.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/arithmetic.h"
#include "ops/cpu/cpu_backend.h"
#include "ops/cpu/norms.h"
#include "ops/cpu/packing.h"

namespace runnel {
namespace {

using cpu::RowBlock;

void store_sums(const float* sums, const RowBlock& block, int tile, Rows out, bool accumulate) {
    const int column_count = std::min(output_tile_size, out.column_count - tile * output_tile_size);
    for (int row = 0; row < block.row_count; ++row, sums += output_tile_size) {
        float* const destination = &out[block.first_row + row][tile * output_tile_size];
        if (accumulate) {
            for (int i = 0; i < column_count; ++i) destination[i] += sums[i];
        } else {
            for (int i = 0; i < column_count; ++i) destination[i] = sums[i];
        }
    }
}

void apply_activation(const cpu::Kernels& kernels, Activation activation, std::span<float> values, const float* gates) {
    const int count = static_cast<int>(values.size());
    if (activation == Activation::SwiGlu) return kernels.apply_swiglu(values.data(), gates, count);
    if (activation == Activation::GeluTanh) return kernels.apply_gelu_tanh(values.data(), count);
    for (float& value : values) value *= 0.5F * (1 + std::erf(value / std::numbers::sqrt2_v<float>));
}

/// Normalizes and packs in chunks, so that the full normalized row is never stored.
void pack_normalized_row(cpu::PackedRows& packed, const RowBlock& block, int row, std::span<const float> x,
                         const RmsNorm& norm) {
    const float scale = cpu::compute_rms_scale(x, norm);
    alignas(64) std::array<float, size_t{16} * cpu::group_size> chunk;
    for (size_t first = 0; first < x.size(); first += chunk.size()) {
        const size_t count = std::min(chunk.size(), x.size() - first);
        cpu::apply_norm_weight(x.subspan(first, count), scale, &norm.weight[first], chunk.data());
        packed.pack_row(block, row, static_cast<int>(first) / cpu::group_size, {chunk.data(), count});
    }
}

}  // namespace

/// Calls body(block, task) for every pair. Each thread gets consecutive tasks, whose weights are adjacent in memory.
template <typename Body>
void CpuBackend::for_each_task(Blocks blocks, int task_count, const Body& body) {
    get_pool().parallel_for(static_cast<int>(blocks.size()) * task_count,
                            [&](int index, int /*thread*/) { body(blocks[index / task_count], index % task_count); });
}

/// Calls body(block, tiles) for every block and every range of the output tiles of `matrix`.
template <typename Body>
void CpuBackend::for_each_tile_range(Blocks blocks, const Matrix& matrix, const Body& body) {
    const int tile_count = matrix.count_output_tiles();
    const int step = count_tiles_per_task(matrix, blocks);
    for_each_task(blocks, ceil_div(tile_count, step), [&](const RowBlock& block, int task) {
        body(block, TileRange{task * step, std::min(step, tile_count - task * step)});
    });
}

int CpuBackend::count_tiles_per_task(const Matrix& matrix, Blocks blocks) const {
    constexpr int min_paired_rows = 40;  // with fewer, unpacking into memory costs more than a wider tile saves
    const bool has_large_block = std::ranges::max(blocks, {}, &RowBlock::row_count).row_count >= min_paired_rows;
    return has_large_block ? kernels_.get_matmul_kernel(matrix.type).max_tile_count : 1;
}

CpuBackend::Blocks CpuBackend::partition_rows(int row_count, const Matrix& widest_matrix) {
    blocks_.clear();
    cpu::append_row_blocks(kernels_, blocks_, {0, row_count}, get_input_format(widest_matrix),
                           widest_matrix.column_count);
    return blocks_;
}

void CpuBackend::notify_observer(ConstRows x, std::span<const int> source_rows, Blocks blocks, Matrices matrices) {
    if (!source_rows.empty()) {
        const Rows rows = observed_rows_.resize(static_cast<int>(source_rows.size()), x.column_count);
        for (int row = 0; row < rows.row_count; ++row) std::ranges::copy(x[source_rows[row]], rows[row].begin());
        x = rows;
    }
    for (auto block = blocks.begin(); block != blocks.end();) {
        RowBlock range = *block;
        for (++block; block != blocks.end() && block->stack_index == range.stack_index; ++block)
            range.row_count += block->row_count;
        observer_(matrices, range.stack_index, x.slice(range.first_row, range.row_count));
    }
}

void CpuBackend::prepare_input(MatmulInput x, std::span<const int> source_rows, Blocks blocks, Matrices matrices) {
    if (lora_batch_.has_adapters() || observer_) x = apply_input_norm(x);
    if (observer_) notify_observer(x.rows, source_rows, blocks, matrices);
    lora_batch_.shrink(x.rows, matrices);
    const int row_count = blocks.back().first_row + blocks.back().row_count;
    std::array<bool, cpu::input_format_count> is_packed{};
    for (const Matrix* const matrix : matrices) {
        if (matrix == nullptr || std::exchange(is_packed[static_cast<int>(get_input_format(*matrix))], true)) continue;
        cpu::PackedRows& input = get_packed_input(*matrix);
        input.reset(get_input_format(*matrix), row_count, x.rows.column_count);
        for_each_row(row_count, x.rows.column_count, [&](int row) {
            const RowBlock& block = *std::partition_point(
                blocks.begin(), blocks.end(), [row](const RowBlock& b) { return b.first_row + b.row_count <= row; });
            const std::span<const float> values = x.rows[source_rows.empty() ? row : source_rows[row]];
            if (x.norm == nullptr) return input.pack_row(block, row - block.first_row, 0, values);
            pack_normalized_row(input, block, row - block.first_row, values, *x.norm);
        });
    }
}

void CpuBackend::compute_tiles(const Matrix& matrix, TileRange tiles, const cpu::PackedRows& input,
                               const RowBlock& block, TileSums& sums) const {
    const cpu::PackedShape shape = get_packed_shape(matrix);
    const auto get_panel = [&](int tile) {
        return shape.get_panel(matrix.data,
                               (int64_t{block.stack_index} * matrix.count_output_tiles() + tile) * output_tile_size);
    };
    const int step = tiles.count == 1 ? 1 : count_tiles_per_task(matrix, {&block, 1});
    for (int i = 0; i < tiles.count; i += step) {
        const cpu::Panel weights = get_panel(tiles.first + i);
        const cpu::Panel next = get_panel(tiles.first + i + 1);
        kernels_.get_matmul_kernel(matrix.type)
            .multiply({weights, input.data(block), input.get_group_count(), block.row_count,
                       &sums[i * cpu::tile_sum_count], step, next.scales - weights.scales, next.codes - weights.codes});
    }
    for (int i = 0; i < tiles.count; ++i) {
        float* const tile_sums = &sums[i * cpu::tile_sum_count];
        const int tile = tiles.first + i;
        if (lora_batch_.may_apply_to(matrix)) lora_batch_.expand_and_add(matrix, tile, block, tile_sums);
        for (int row = 0; row < block.row_count && matrix.bias != nullptr; ++row) {
            for (int k = 0; k < output_tile_size; ++k)
                tile_sums[row * output_tile_size + k] += matrix.bias[tile * output_tile_size + k];
        }
    }
}

void CpuBackend::write_tiles(const Matrix& matrix, TileRange tiles, const cpu::PackedRows& input, const RowBlock& block,
                             Rows out, bool accumulate) const {
    alignas(64) TileSums sums;
    compute_tiles(matrix, tiles, input, block, sums);
    for (int i = 0; i < tiles.count; ++i)
        store_sums(&sums[i * cpu::tile_sum_count], block, tiles.first + i, out, accumulate);
}

void CpuBackend::project(MatmulInput x, std::initializer_list<Projection> projections) {
    if (x.rows.row_count == 0) return;
    const Blocks blocks = partition_rows(x.rows.row_count, projections.begin()->matrix);
    const int step = count_tiles_per_task(projections.begin()->matrix, blocks);
    const auto count_tasks = [step](const Projection& p) {
        return p.output_tiles.empty() ? ceil_div(p.matrix.count_output_tiles(), step)
                                      : static_cast<int>(p.output_tiles.size());
    };
    std::array<const Matrix*, 3> matrices{};
    std::ranges::transform(projections, matrices.begin(), [](const Projection& p) { return &p.matrix; });
    prepare_input(x, {}, blocks, matrices);
    int task_count = 0;
    for (const Projection& projection : projections) task_count += count_tasks(projection);
    for_each_task(blocks, task_count, [&](const RowBlock& block, int task) {
        const Projection* projection = projections.begin();
        for (; task >= count_tasks(*projection); ++projection) task -= count_tasks(*projection);
        const auto& [matrix, out, output_tiles] = *projection;
        const TileRange tiles = output_tiles.empty()
                                    ? TileRange{task * step, std::min(step, matrix.count_output_tiles() - task * step)}
                                    : TileRange{output_tiles[task]};
        write_tiles(matrix, tiles, get_packed_input(matrix), block, out, false);
    });
}

void CpuBackend::write_matmul(const Matrix& matrix, const cpu::PackedRows& input, Blocks blocks, Rows out,
                              bool accumulate) {
    for_each_tile_range(blocks, matrix, [&](const RowBlock& block, TileRange tiles) {
        write_tiles(matrix, tiles, input, block, out, accumulate);
    });
}

void CpuBackend::add_projection(ConstRows x, const Matrix& matrix, Rows out) {
    if (x.row_count == 0) return;
    const Blocks blocks = partition_rows(x.row_count, matrix);
    prepare_input(x, {}, blocks, std::array{&matrix});
    write_matmul(matrix, get_packed_input(matrix), blocks, out, true);
}

void CpuBackend::add_embedding_lora(const Matrix& table, std::span<const TokenId> ids, Rows out) {
    lora_batch_.shrink(ids, table);
    const int tile_count = ceil_div(out.column_count, output_tile_size);
    for_each_task(partition_rows(out.row_count, table), tile_count, [&](const RowBlock& block, int tile) {
        alignas(64) std::array<float, cpu::tile_sum_count> sums{};
        lora_batch_.expand_and_add(table, tile, block, sums.data());
        store_sums(sums.data(), block, tile, out, true);
    });
}

/// An output tile of hidden values is one input group of the down projection, so each tile is packed immediately.
void CpuBackend::run_feed_forward(MatmulInput x, std::span<const int> source_rows, Blocks blocks,
                                  const FeedForward& network, Rows out, bool accumulate) {
    const Matrix& up = network.up;
    const Matrix& down = network.down;
    const std::optional<Matrix>& gate = network.gate;
    prepare_input(x, source_rows, blocks, std::array{&up, gate ? &*gate : nullptr});
    packed_hidden_.reset(get_input_format(down), out.row_count, down.column_count);
    const Rows unpacked =
        unpacked_hidden_.resize(lora_batch_.may_apply_to(down) || observer_ ? out.row_count : 0, down.column_count);
    for_each_tile_range(blocks, up, [&](const RowBlock& block, TileRange tiles) {
        alignas(64) TileSums up_sums;
        alignas(64) TileSums gate_sums;
        compute_tiles(up, tiles, get_packed_input(up), block, up_sums);
        if (network.activation == Activation::SwiGlu)
            compute_tiles(*gate, tiles, get_packed_input(*gate), block, gate_sums);
        for (int i = 0; i < tiles.count; ++i) {
            const std::span values(&up_sums[i * cpu::tile_sum_count], block.row_count * output_tile_size);
            apply_activation(kernels_, network.activation, values, &gate_sums[i * cpu::tile_sum_count]);
            for (int row = 0; row < block.row_count; ++row)
                packed_hidden_.pack_row(block, row, tiles.first + i,
                                        values.subspan(row * output_tile_size, output_tile_size));
            if (unpacked.row_count > 0) store_sums(values.data(), block, tiles.first + i, unpacked, false);
        }
    });
    if (observer_) notify_observer(unpacked, {}, blocks, std::array{&down});
    lora_batch_.shrink(unpacked, std::array{&down});
    write_matmul(down, packed_hidden_, blocks, out, accumulate);
}

void CpuBackend::add_feed_forward(MatmulInput x, const FeedForward& network, Rows out) {
    if (out.row_count == 0) return;
    run_feed_forward(x, {}, partition_rows(out.row_count, network.get_widest_matrix()), network, out, true);
}

}  // namespace runnel
