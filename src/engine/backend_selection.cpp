#include "engine/backend_selection.h"

#include <format>

#include "base/error.h"
#include "base/file.h"
#include "ops/cpu/cpu_backend.h"
#include "ops/gpu.h"

namespace runnel {
namespace {

// Headroom for activations and the first KV cache pages, and for the tokenizer or one matrix in 16 bits.
constexpr int64_t cpu_working_bytes = int64_t{64} << 20;
constexpr int64_t gpu_working_bytes = int64_t{256} << 20;

/// Returns the required and available sizes as text, or an empty string if `footprint` fits.
std::string describe_deficit(Backend& backend, const MemoryFootprint& footprint, int64_t working_bytes) {
    int64_t total = footprint.other_bytes + working_bytes;
    for (const Matrix& matrix : footprint.matrices) total += static_cast<int64_t>(backend.compute_packed_bytes(matrix));
    const int64_t available = backend.get_memory().get_available_bytes();
    if (total <= available) return "";
    return std::format("the model needs {} and {} is available", format_bytes(total), format_bytes(available));
}

/// Returns null if the engine should fall back to the CPU.
std::unique_ptr<Backend> try_open_gpu(const EngineOptions& options, const MemoryFootprint& footprint,
                                      const cpu::Kernels& kernels) {
    std::unique_ptr<Backend> gpu;
    std::string deficit;
    try {
        if (footprint.has_adapters) throw_error("LoRA adapters are not supported; merge with `runnel convert --lora`");
        gpu = create_gpu_backend({options.thread_count, options.gpu_batch_invariant, options.log});
        deficit = describe_deficit(*gpu, footprint, gpu_working_bytes);
        if (deficit.empty()) {
            CpuBackend reference(1, kernels);
            run_self_test(*gpu, reference);
            options.log(std::format("note: using the GPU, {}; the CUDA backend is experimental", gpu->get_name()));
            return gpu;
        }
    } catch (const Error& error) {
        options.log(std::format("note: using the CPU, not the GPU: {}", error.what()));
        return nullptr;
    }
    if (options.gpu == GpuPolicy::Always) {
        throw_error("not enough memory on {}: {}; use a smaller quantization, or -ngl 0 for the CPU", gpu->get_name(),
                    deficit);
    }
    options.log(std::format("note: using the CPU, not the GPU: {} on {}", deficit, gpu->get_name()));
    return nullptr;
}

}  // namespace

std::unique_ptr<Backend> select_backend(const EngineOptions& options, const MemoryFootprint& footprint) {
    const cpu::Kernels& kernels = cpu::select_kernels(options.log);
    if (options.gpu != GpuPolicy::Never) {
        if (std::unique_ptr<Backend> gpu = try_open_gpu(options, footprint, kernels)) return gpu;
    }
    auto cpu = std::make_unique<CpuBackend>(options.thread_count, kernels);
    const std::string deficit = describe_deficit(*cpu, footprint, cpu_working_bytes);
    if (deficit.empty()) return cpu;
    throw ModelTooLarge(std::format("not enough memory: {}; use a smaller quantization or --quantize Q4_0", deficit));
}

}  // namespace runnel
