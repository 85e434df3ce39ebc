#include "ops/cuda/blas.h"

#include <cstring>
#include <format>

#include <cublasLt.h>

#include "base/error.h"

#define RUNNEL_BLAS(FUNCTION, ...) check_blas(#FUNCTION, RUNNEL_FIND(get_blas_library(), FUNCTION)(__VA_ARGS__))

namespace runnel::cuda {
namespace {

constexpr size_t workspace_bytes = size_t{32} << 20;  // NVIDIA's recommendation for sm_90

const SharedLibrary& get_blas_library() {
    static const SharedLibrary library(std::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR));
    return library;
}

void check_blas(const char* function_name, cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    throw_error("{} failed: {}", function_name, RUNNEL_FIND(get_blas_library(), cublasLtGetStatusString)(status));
}

/// cuBLASLt is column-major, so a row-major matrix is described as its transpose.
auto create_layout(const Device& device, cudaDataType type, int row_count, int column_count) {
    cublasLtMatrixLayout_t layout = nullptr;
    RUNNEL_BLAS(cublasLtMatrixLayoutCreate, &layout, type, column_count, row_count, column_count);
    return device.wrap_handle(
        layout, [](cublasLtMatrixLayout_t created) { RUNNEL_BLAS(cublasLtMatrixLayoutDestroy, created); });
}

auto create_matmul_descriptor(const Device& device) {
    cublasLtMatmulDesc_t operation = nullptr;
    RUNNEL_BLAS(cublasLtMatmulDescCreate, &operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto owned = device.wrap_handle(
        operation, [](cublasLtMatmulDesc_t created) { RUNNEL_BLAS(cublasLtMatmulDescDestroy, created); });
    const int32_t transposed = CUBLAS_OP_T;
    RUNNEL_BLAS(cublasLtMatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof transposed);
    return owned;
}

}  // namespace

Blas::Blas(Stream& stream) : stream_(stream) {
    const Device& device = stream.get_device();
    const Device::ContextGuard guard(device);
    cublasLtHandle_t handle = nullptr;
    RUNNEL_BLAS(cublasLtCreate, &handle);
    handle_ = device.wrap_handle(handle, [](cublasLtHandle_t created) { RUNNEL_BLAS(cublasLtDestroy, created); });
    workspace_ = Buffer(stream, workspace_bytes);
}

void Blas::enqueue(const void* arguments, CUstream stream) {
    Gemm gemm{};
    std::memcpy(&gemm, arguments, sizeof gemm);
    const Device& device = stream_.get_device();
    const auto operation = create_matmul_descriptor(device);
    const auto weights_layout = create_layout(device, CUDA_R_16F, gemm.output_count, gemm.column_count);
    const auto x_layout = create_layout(device, CUDA_R_16F, gemm.row_count, gemm.column_count);
    const auto out_layout = create_layout(device, CUDA_R_32F, gemm.row_count, gemm.output_count);
    const auto& [alpha, beta] = gemm.alpha_beta;
    // With a null algorithm, cuBLASLt selects one and caches the selection for the shape.
    RUNNEL_BLAS(cublasLtMatmul, handle_.get(), operation.get(), &alpha, gemm.weights, weights_layout.get(), gemm.x,
                x_layout.get(), &beta, gemm.out, out_layout.get(), gemm.out, out_layout.get(), nullptr,
                workspace_.data(), workspace_.size(), stream);
}

}  // namespace runnel::cuda
