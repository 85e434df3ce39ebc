// Emulates the subset of cuBLASLt that Runnel calls: D = alpha op(A) B + beta C, with column-major matrices.

#include <cstdlib>
#include <cstring>
#include <vector>

#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#include "base/half.h"
#include "block.h"
#include "gpu.h"

namespace emulator {
namespace {

struct MatrixLayout {
    cudaDataType type;
    uint64_t row_count;
    uint64_t column_count;
    int64_t stride;

    size_t get_value_bytes() const { return type == CUDA_R_32F ? 4 : 2; }

    /// Returns the matrix at `data` as column-major floats, transposed if requested.
    std::vector<float> read(const void* data, bool transposed) const {
        Gpu::get_instance().check_range(data, ((column_count - 1) * stride + row_count) * get_value_bytes());
        std::vector<float> values(row_count * column_count);
        for (size_t i = 0; i < values.size(); ++i) {
            const size_t offset = i / row_count * stride + i % row_count;
            values[transposed ? i % row_count * column_count + i / row_count : i] =
                type == CUDA_R_32F ? static_cast<const float*>(data)[offset]
                                   : runnel::half_to_float(static_cast<const uint16_t*>(data)[offset]);
        }
        return values;
    }

    /// Returns whether `data` and the stride have the alignment that cuBLASLt's default algorithm selection assumes.
    bool is_aligned(const void* data) const {
        return reinterpret_cast<uintptr_t>(data) % 256 == 0 && stride * get_value_bytes() % 16 == 0;
    }
};

struct Operation {
    int32_t transpose_a = CUBLAS_OP_N;
};

template <typename Object, typename Handle>
cublasStatus_t create_handle(Handle* handle, Object object) {
    *handle = reinterpret_cast<Handle>(new Object(object));
    return CUBLAS_STATUS_SUCCESS;
}

template <typename Object, typename Handle>
cublasStatus_t destroy_handle(Handle handle) {
    delete reinterpret_cast<Object*>(handle);
    return CUBLAS_STATUS_SUCCESS;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): CUDA's own names
const char* cublasLtGetStatusString(cublasStatus_t /*status*/) {
    return "emulated failure";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    return std::getenv("EMULATED_GPU_NO_BLAS") != nullptr ? CUBLAS_STATUS_NOT_INITIALIZED : create_handle(handle, 0);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    return destroy_handle<int>(handle);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t row_count,
                                          uint64_t column_count, int64_t stride) {
    return create_handle(layout, MatrixLayout{type, row_count, column_count, stride});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
    return destroy_handle<MatrixLayout>(layout);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute_type,
                                        cudaDataType_t scale_type) {
    return compute_type == CUBLAS_COMPUTE_32F && scale_type == CUDA_R_32F ? create_handle(operation, Operation())
                                                                          : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
    return destroy_handle<Operation>(operation);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
    if (attribute != CUBLASLT_MATMUL_DESC_TRANSA || size != sizeof(int32_t)) return CUBLAS_STATUS_INVALID_VALUE;
    std::memcpy(&reinterpret_cast<Operation*>(operation)->transpose_a, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* /*algorithm*/, void* workspace, size_t workspace_bytes,
                              cudaStream_t /*stream*/) {
    if (!has_context()) report_violation("cublasLtMatmul is called without a context");
    const MatrixLayout left = *reinterpret_cast<MatrixLayout*>(a_layout);
    const MatrixLayout right = *reinterpret_cast<MatrixLayout*>(b_layout);
    const MatrixLayout out = *reinterpret_cast<MatrixLayout*>(d_layout);
    const bool transposed = reinterpret_cast<Operation*>(operation)->transpose_a == CUBLAS_OP_T;
    const bool shapes_match = (transposed ? left.column_count : left.row_count) == out.row_count &&
                              (transposed ? left.row_count : left.column_count) == right.row_count &&
                              right.column_count == out.column_count;
    const bool is_supported = left.type == CUDA_R_16F && right.type == CUDA_R_16F && out.type == CUDA_R_32F && c == d &&
                              c_layout == d_layout && left.is_aligned(a) && right.is_aligned(b) && out.is_aligned(d);
    if (!shapes_match || !is_supported) return shapes_match ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_INVALID_VALUE;

    const std::lock_guard lock(Gpu::get_instance().mutex);
    write_trace(__func__);
    Gpu::get_instance().check_range(workspace, workspace_bytes);
    Gpu::get_instance().launch(
        [=, alpha_value = *static_cast<const float*>(alpha), beta_value = *static_cast<const float*>(beta)] {
            const std::vector<float> a_values = left.read(a, transposed);
            const std::vector<float> b_values = right.read(b, false);
            const std::vector<float> c_values = out.read(d, false);
            for (size_t column = 0; column < out.column_count; ++column) {
                std::vector<float> sums(out.row_count);
                for (size_t k = 0; k < right.row_count; ++k) {
                    const float factor = b_values[column * right.row_count + k];
                    for (size_t row = 0; row < out.row_count; ++row)
                        sums[row] += a_values[k * out.row_count + row] * factor;
                }
                for (size_t row = 0; row < out.row_count; ++row) {
                    static_cast<float*>(d)[column * out.stride + row] =
                        alpha_value * sums[row] +
                        (beta_value != 0 ? beta_value * c_values[column * out.row_count + row] : 0);
                }
            }
        });
    return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
