#pragma once

#include <cstddef>
#include <memory>

#include "ops/cuda/kernels/fragments.h"
#include "ops/cuda/stream.h"

struct cublasLtContext;

namespace runnel::cuda {

/// A wrapper for cuBLASLt, which is loaded at run time because it takes 500 MB and is not part of the driver.
class Blas final : private LibraryLauncher {
public:
    /// Throws Error if the library is missing.
    explicit Blas(Stream& stream);

    /// Required pointer alignment in bytes. The size of an output row must also be a multiple of 16 bytes.
    static constexpr size_t alignment = 256;

    struct Gemm {
        const void* weights;  ///< [output][column], in F16
        const void* x;        ///< [row][column], in F16
        float* out;           ///< [row][output]
        int row_count;
        int output_count;
        int column_count;
        Pair<float> alpha_beta;  ///< out = alpha * x * transpose(weights) + beta * out
        int padding = 0;         ///< explicit, because launches are compared byte for byte
    };

    void multiply(const Gemm& gemm) { stream_.get_launch_queue().add<Gemm>(*this, gemm); }

private:
    void enqueue(const void* arguments, CUstream stream) override;

    Stream& stream_;
    Buffer workspace_;
    std::shared_ptr<cublasLtContext> handle_;
};

}  // namespace runnel::cuda
