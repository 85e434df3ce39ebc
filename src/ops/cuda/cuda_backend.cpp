#include "ops/cuda/cuda_backend.h"

#include <algorithm>
#include <chrono>
#include <format>

#include "base/error.h"
#include "ops/cuda/device_sampler.h"
#include "ops/cuda/packing.h"

namespace runnel {

std::unique_ptr<Backend> create_gpu_backend(const GpuOptions& options) {
    return std::make_unique<cuda::CudaBackend>(options);
}

namespace cuda {

CudaBackend::CudaBackend(const GpuOptions& options)
    : Backend(std::make_unique<Stream>(), options.thread_count), stream_(static_cast<Stream&>(get_memory())) {
    if (options.is_batch_invariant) return;
    try {
        blas_.emplace(stream_);
    } catch (const Error& error) {
        options.log(std::format("note: prompts will be slow without cuBLASLt: {}", error.what()));
    }
}

Rows CudaBackend::download_rows(Rows x) {
    return {static_cast<float*>(stream_.download_pinned(x.data, x.size_bytes())), x.row_count, x.column_count};
}

Capabilities CudaBackend::get_capabilities() const {
    return {.uses_host_memory = false,
            .is_asynchronous = true,
            .has_fast_prefill = true,
            .max_invariant_rows = blas_ ? max_rows_without_blas : Capabilities().max_invariant_rows,
            .default_batch_tokens = 2048,
            .default_max_sequences = 64,
            .pages_per_slab = 32};
}

std::unique_ptr<BatchSampler> CudaBackend::create_sampler(SamplingVocabulary vocabulary) {
    return std::make_unique<DeviceSampler>(stream_, get_pool(), std::move(vocabulary));
}

size_t CudaBackend::compute_packed_bytes(const Matrix& shape) const {
    if (shape.stack_size > max_experts)
        throw_error("a layer has {} experts; the CUDA backend supports at most {}", shape.stack_size, max_experts);
    return describe_packed(shape).get_total_bytes();
}

/// F16 weight copies use at most a quarter of the free memory, which leaves the rest to the KV cache.
void CudaBackend::finish_loading() {
    if (blas_) weights_.cache_f16_copies(stream_.get_available_bytes() / 4);
    download_rows({});
}

/// Times device-to-device copies. Each copy reads and writes `size` bytes.
double CudaBackend::measure_bandwidth() {
    using Clock = std::chrono::steady_clock;
    constexpr int copy_count = 8;
    const auto size = static_cast<size_t>(std::min(stream_.get_available_bytes() / 4, int64_t{512} << 20));
    const Buffer source = Buffer::make_zeroed(stream_, size);
    const Buffer destination = Buffer::make_zeroed(stream_, size);
    download_rows({});
    const auto start = Clock::now();
    for (int i = 0; i < copy_count; ++i) stream_.copy(destination.data(), source.data(), size);
    download_rows({});
    return 2.0 * copy_count * static_cast<double>(size) / std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace cuda
}  // namespace runnel
