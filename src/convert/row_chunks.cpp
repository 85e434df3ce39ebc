#include "convert/row_chunks.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "base/half.h"
#include "formats/finite.h"

namespace runnel {
namespace {

constexpr int64_t max_chunk_values = 1 << 18;

int64_t count_rows_per_chunk(const Tensor& tensor) {
    return std::max<int64_t>(1, max_chunk_values / tensor.count_columns());
}

}  // namespace

void check_value_range(const Tensor& tensor, BlockType type, const RowChunk& chunk) {
    if (type != tensor.type && (type == BlockType::F16 || is_quantized(type)) && chunk.max_abs > max_half) {
        throw_error("tensor {} has a value of magnitude {:g}, which is too large for {}; use BF16", tensor.name,
                    chunk.max_abs, get_block_info(type).name);
    }
}

int64_t sum_tensor_bytes(std::span<const Tensor> tensors) {
    int64_t bytes = 0;
    for (const Tensor& tensor : tensors) bytes += tensor.size_bytes();
    return bytes;
}

void stream_row_chunks(std::span<const Tensor> tensors, ThreadPool& pool, const ProgressCallback& progress,
                       const std::function<void(const RowChunk&)>& on_chunk) {
    std::vector<std::pair<size_t, int64_t>> chunk_starts;  // (tensor index, first row)
    const int64_t total_bytes = sum_tensor_bytes(tensors);
    for (size_t t = 0; t < tensors.size(); ++t) {
        for (int64_t row = 0; row < tensors[t].count_rows(); row += count_rows_per_chunk(tensors[t]))
            chunk_starts.emplace_back(t, row);
    }

    std::vector<std::vector<std::byte>> raw_buffers(pool.size());
    std::vector<std::vector<float>> float_buffers(pool.size());
    std::atomic<size_t> next_chunk = 0;  // keeps file order, whatever the order of the pool's indices
    std::atomic<int64_t> done_bytes = 0;
    pool.parallel_for(static_cast<int>(chunk_starts.size()), [&](int /*index*/, int thread) {
        if (thread == 0 && progress) progress(done_bytes, total_bytes);
        const auto [t, first_row] = chunk_starts[next_chunk++];
        const Tensor& tensor = tensors[t];
        const int64_t row_count = std::min(count_rows_per_chunk(tensor), tensor.count_rows() - first_row);
        const std::span<std::byte> bytes = get_scratch_span(raw_buffers[thread], row_count * tensor.get_row_bytes());
        const std::span<float> floats = get_scratch_span(float_buffers[thread], row_count * tensor.count_columns());
        tensor.read_rows(first_row, row_count, bytes.data());
        dequantize(tensor.type, bytes.data(), floats);
        const RowChunk chunk{t, first_row, bytes, floats, find_max_abs(floats), thread};
        if (!std::isfinite(chunk.max_abs)) check_finite(tensor, first_row, floats);
        on_chunk(chunk);
        done_bytes += std::ssize(bytes);
    });
    if (progress) progress(total_bytes, total_bytes);
}

}  // namespace runnel
