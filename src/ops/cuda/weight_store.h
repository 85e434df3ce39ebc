#pragma once

#include <unordered_map>
#include <vector>

#include "base/thread_pool.h"
#include "formats/tensor.h"
#include "ops/cuda/stream.h"

namespace runnel::cuda {

/// Owns the packed matrices on the GPU, and F16 copies of the quantized ones for cuBLASLt.
class WeightStore {
public:
    explicit WeightStore(Stream& stream) : stream_(stream) {}

    /// Packs and uploads `tensor`, and returns the value for Matrix::data.
    const std::byte* add(const Tensor& tensor, const Matrix& shape, ThreadPool& pool);
    PackedMatrix get_packed(const Matrix& matrix) const;

    /// Caches F16 copies of the quantized matrices other than experts, in load order, up to `max_bytes` in total.
    void cache_f16_copies(int64_t max_bytes);
    /// Returns the weights of a non-F32 matrix as row-major F16. A matrix without a cached copy is dequantized into a
    /// scratch buffer, which the next call overwrites. The values are identical in both cases.
    const void* get_f16_weights(const Matrix& matrix);

private:
    struct Entry {
        PackedMatrix matrix;
        Buffer packed;
        Buffer f16_copy;
    };

    void dequantize(const PackedMatrix& matrix, uint16_t* out);

    Stream& stream_;
    std::vector<Entry> entries_;
    std::unordered_map<const std::byte*, size_t> entry_indices_;
    Scratch<uint16_t> dequantized_{stream_};
};

}  // namespace runnel::cuda
