#include "ops/cuda/weight_store.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "ops/cuda/kernels/weight_layouts.h"
#include "ops/cuda/packing.h"

namespace runnel::cuda {
namespace {

size_t count_padded_values(const PackedMatrix& matrix) {
    return size_t{1} * matrix.row_count * matrix.step_count * columns_per_step;
}

/// Returns the power of two that divides the largest finite magnitude of a BF16 tensor into the range [2^14, 2^15).
float compute_f16_scale(const Tensor& tensor, ThreadPool& pool) {
    constexpr int64_t rows_per_batch = 64;
    constexpr int infinity_bits = 0x7F80;
    constexpr int min_magnitude = 0x1000;  // 2^-95, so that the scale is a normal float
    std::vector<int> maxima(pool.size(), min_magnitude);
    pool.parallel_for(static_cast<int>(ceil_div(tensor.count_rows(), rows_per_batch)), [&](int batch, int thread) {
        const int64_t row_count = std::min(rows_per_batch, tensor.count_rows() - batch * rows_per_batch);
        std::vector<uint16_t> values(row_count * tensor.count_columns());
        tensor.read_rows(batch * rows_per_batch, row_count, reinterpret_cast<std::byte*>(values.data()));
        int max_magnitude = maxima[thread];
        for (const int value : values)
            max_magnitude = std::max(max_magnitude, (value & infinity_bits) != infinity_bits ? value & 0x7FFF : 0);
        maxima[thread] = max_magnitude;
    });
    return std::ldexp(1.0F, std::ilogb(bfloat_to_float(static_cast<uint16_t>(std::ranges::max(maxima)))) - 14);
}

}  // namespace

const std::byte* WeightStore::add(const Tensor& tensor, const Matrix& shape, ThreadPool& pool) {
    PackedMatrix matrix = describe_packed(shape);
    Buffer buffer(stream_, matrix.get_total_bytes());
    matrix.data = buffer.data();
    if (shape.type == BlockType::BF16) matrix.scale = compute_f16_scale(tensor, pool);
    const size_t tile_bytes = matrix.get_tile_bytes();
    const size_t tile_count = matrix.get_total_bytes() / tile_bytes;
    // A batch fits in the uploader's buffer, so its transfer overlaps with packing the next batch.
    const size_t tiles_per_batch = std::max<size_t>(Uploader::capacity_bytes / tile_bytes, 1);
    std::vector<std::byte> batch;
    for (size_t first_tile = 0; first_tile < tile_count; first_tile += tiles_per_batch) {
        const size_t batch_tile_count = std::min(tiles_per_batch, tile_count - first_tile);
        batch.assign(batch_tile_count * tile_bytes, std::byte{0});
        pool.parallel_for(static_cast<int>(batch_tile_count), [&](int i, int /*thread*/) {
            const auto tile = static_cast<int64_t>(first_tile + i);
            const auto first_row = static_cast<int>(tile % matrix.count_tiles() * weight_tile_rows);
            const int row_count = std::min(weight_tile_rows, shape.row_count - first_row);
            if (row_count <= 0) return;
            std::vector<std::byte> source_rows(tensor.get_row_bytes() * row_count);
            tensor.read_rows(tile / matrix.count_tiles() * shape.row_count + first_row, row_count, source_rows.data());
            pack_tile(shape, matrix.scale, source_rows.data(), row_count, &batch[i * tile_bytes]);
        });
        stream_.upload(buffer.data() + first_tile * tile_bytes, batch.data(), batch.size());
    }
    entries_.push_back({matrix, std::move(buffer)});
    entry_indices_[matrix.data] = entries_.size() - 1;
    return matrix.data;
}

PackedMatrix WeightStore::get_packed(const Matrix& matrix) const {
    PackedMatrix packed = entries_[entry_indices_.at(matrix.data)].matrix;
    packed.bias = matrix.bias;
    return packed;
}

void WeightStore::cache_f16_copies(int64_t max_bytes) {
    for (Entry& entry : entries_) {
        const PackedMatrix& matrix = entry.matrix;
        const auto bytes = static_cast<int64_t>(sizeof(uint16_t) * count_padded_values(matrix));
        if (is_float_format(matrix.format) || matrix.stack_size > 1 || bytes > max_bytes) continue;
        max_bytes -= bytes;
        entry.f16_copy = Buffer(stream_, bytes);
        dequantize(matrix, entry.f16_copy.data<uint16_t>());
    }
}

const void* WeightStore::get_f16_weights(const Matrix& matrix) {
    const Entry& entry = entries_[entry_indices_.at(matrix.data)];
    if (entry.matrix.format == PackedFormat::F16) return matrix.data;
    if (entry.f16_copy.size() > 0) return entry.f16_copy.data();
    uint16_t* const out = dequantized_.reserve(count_padded_values(entry.matrix));
    dequantize(entry.matrix, out);
    return out;
}

void WeightStore::dequantize(const PackedMatrix& matrix, uint16_t* out) {
    stream_.launch(kernel::dequantize_rows,
                   ceil_div<int64_t>(int64_t{4} * matrix.row_count * matrix.step_count, threads_per_block),
                   {.matrix = matrix, .f16_out = out, .row_count = matrix.row_count});
}

}  // namespace runnel::cuda
