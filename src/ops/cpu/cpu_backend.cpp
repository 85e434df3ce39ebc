#include "ops/cpu/cpu_backend.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/arithmetic.h"
#include "base/machine.h"
#include "ops/cpu/packing.h"

namespace runnel {

CpuBackend::CpuBackend(int thread_count, const cpu::Kernels& kernels)
    : Backend(std::make_unique<HostMemory>(), thread_count), kernels_(kernels) {}

cpu::PackedShape CpuBackend::get_packed_shape(const Matrix& matrix) const {
    return cpu::make_packed_shape(kernels_, matrix.type, matrix.column_count,
                                  int64_t{matrix.count_output_tiles()} * matrix.stack_size);
}

size_t CpuBackend::compute_max_packed_bytes(const Matrix& shape) {
    const auto widest_format = shape.type == BlockType::F32 ? cpu::InputFormat::Float32 : cpu::InputFormat::Int16;
    const int64_t tile_count = int64_t{shape.count_output_tiles()} * shape.stack_size;
    return cpu::PackedShape(shape.type, widest_format, shape.column_count, output_tile_size, tile_count).size_bytes();
}

const std::byte* CpuBackend::pack_matrix(const Tensor& tensor, const Matrix& shape) {
    const cpu::PackedShape packed = get_packed_shape(shape);
    const size_t row_bytes = tensor.get_row_bytes();
    const int tiles_per_matrix = shape.count_output_tiles();
    std::byte* const data = weight_arena_.allocate(compute_packed_bytes(shape));

    const int tile_count = tiles_per_matrix * shape.stack_size;
    const int tiles_per_task = static_cast<int>(ceil_div(size_t{1} << 20, row_bytes * output_tile_size));
    get_pool().parallel_for(ceil_div(tile_count, tiles_per_task), [&](int task, int /*thread*/) {
        const Buffer rows(get_memory(), row_bytes * output_tile_size);
        for (int tile = task * tiles_per_task; tile < std::min((task + 1) * tiles_per_task, tile_count); ++tile) {
            const int first_row = tile % tiles_per_matrix * output_tile_size;
            const int row_count = std::min(output_tile_size, shape.row_count - first_row);
            tensor.read_rows(int64_t{tile / tiles_per_matrix} * shape.row_count + first_row, row_count, rows.data());
            for (int row = 0; row < row_count; row += packed.rows_per_panel)
                cpu::pack_panel(kernels_, packed, rows.data() + row * row_bytes,
                                std::min(packed.rows_per_panel, row_count - row),
                                packed.get_panel(data, int64_t{tile} * output_tile_size + row));
        }
    });
    return data;
}

void CpuBackend::embed_tokens(const Matrix& table, std::span<const TokenId> ids, Rows out) {
    const cpu::PackedShape packed = get_packed_shape(table);
    for_each_row(out.row_count, 4 * out.column_count,
                 [&](int row) { cpu::dequantize_row(packed, table.data, ids[row], out[row]); });
    if (lora_batch_.may_apply_to(table)) add_embedding_lora(table, ids, out);
}

double CpuBackend::measure_bandwidth() {
    using Clock = std::chrono::steady_clock;
    constexpr size_t chunk_bytes = (size_t{2} << 20) + 4096;  // the offset avoids cache set conflicts
    // The buffer is far larger than any CPU cache if enough memory is available.
    const int chunk_count = static_cast<int>(std::clamp<int64_t>(query_available_memory() / 2 / chunk_bytes, 16, 256));
    const size_t total_bytes = chunk_count * chunk_bytes;
    Arena arena;
    std::byte* const bytes = arena.allocate(total_bytes);
    get_pool().parallel_for(chunk_count,
                            [&](int i, int /*thread*/) { std::memset(bytes + i * chunk_bytes, 1, chunk_bytes); });
    std::array<double, 9> rates{};
    for (double& rate : rates) {
        const auto start = Clock::now();
        get_pool().parallel_for(
            chunk_count, [&](int i, int /*thread*/) { kernels_.stream_bytes(bytes + i * chunk_bytes, chunk_bytes); });
        rate = static_cast<double>(total_bytes) / std::chrono::duration<double>(Clock::now() - start).count();
    }
    std::ranges::sort(rates);
    return rates[rates.size() / 2];
}

}  // namespace runnel
