#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "formats/tensor.h"

namespace runnel {

/// Receives the completed and total work (input bytes, for tensors) on the calling thread. May throw to cancel.
using ProgressCallback = std::function<void(int64_t done, int64_t total)>;

/// Consecutive rows of a tensor. The spans are valid only during the callback.
struct RowChunk {
    size_t tensor_index;
    int64_t first_row;
    std::span<const std::byte> raw_bytes;
    std::span<const float> values;
    float max_abs;
    int thread_index;
};

/// Throws Error if `chunk` has a value that is too large for `type`.
void check_value_range(const Tensor& tensor, BlockType type, const RowChunk& chunk);

/// Returns the first `size` elements of `buffer`, growing it if necessary.
template <typename T>
std::span<T> get_scratch_span(std::vector<T>& buffer, size_t size) {
    if (buffer.size() < size) buffer.resize(size);
    return {buffer.data(), size};
}

int64_t sum_tensor_bytes(std::span<const Tensor> tensors);

/// Passes every row of `tensors` to `on_chunk`, in chunks of about 1 MiB of floats, on the threads of `pool`. Throws
/// Error, naming the tensor and row, if a value is NaN or infinite.
void stream_row_chunks(std::span<const Tensor> tensors, ThreadPool& pool, const ProgressCallback& progress,
                       const std::function<void(const RowChunk&)>& on_chunk);

}  // namespace runnel
