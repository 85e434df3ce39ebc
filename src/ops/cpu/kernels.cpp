#include "ops/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/os/os.h"
#include "ops/cpu/isa/sets.h"
#include "ops/cpu/packing.h"

namespace runnel::cpu {
namespace {

/// Returns whether `kernels` and a scalar reference agree on one output tile of a small matmul with `type` weights.
bool matches_reference_matmul(const Kernels& kernels, BlockType type) {
    constexpr int column_count = 256;
    constexpr int row_count = 5;
    constexpr int group_count = column_count / group_size;
    const PackedShape shape = make_packed_shape(kernels, type, column_count, 1);
    const size_t row_bytes = get_stored_size(type, column_count);
    // Bytes below 0x40 at odd offsets keep every F16 scale small and finite.
    std::vector<std::byte> stored(row_bytes * output_tile_size);
    for (size_t i = 0; i < stored.size(); ++i) stored[i] = std::byte(i * i / 7 % (i % 2 == 0 ? 256 : 0x40));
    std::vector<std::byte> packed(shape.size_bytes());
    for (int row = 0; row < output_tile_size; row += shape.rows_per_panel) {
        pack_panel(kernels, shape, &stored[row * row_bytes], shape.rows_per_panel, shape.get_panel(packed.data(), row));
    }
    // Integers that reach 127 in every group are quantized to 8 bits without error.
    std::vector<float> x(size_t{row_count} * column_count);
    for (size_t i = 0; i < x.size(); ++i) x[i] = i % group_size == 0 ? 127 : static_cast<float>(i * 37 % 255) - 127;
    const size_t group_bytes = get_input_group_bytes(shape.input_format);
    std::vector<std::byte> groups(group_bytes * group_count * row_count);
    for (int row = 0; row < row_count; ++row)
        kernels.pack_input(shape.input_format, &x[row * column_count], group_count, &groups[row * group_bytes],
                           row_count);
    std::vector<float> sums(size_t{row_count} * output_tile_size);
    kernels.get_matmul_kernel(type).multiply(
        {shape.get_panel(std::as_const(packed).data(), 0), groups.data(), group_count, row_count, sums.data()});

    std::vector<float> weights(size_t{output_tile_size} * column_count);
    dequantize(type, stored.data(), weights);
    for (size_t i = 0; i < sums.size(); ++i) {
        double sum = 0;
        double magnitude = 0;
        for (int k = 0; k < column_count; ++k) {
            const double term =
                double{weights[i % output_tile_size * column_count + k]} * x[i / output_tile_size * column_count + k];
            sum += term;
            magnitude += std::abs(term);
        }
        if (!(std::abs(sums[i] - sum) <= 1e-4 * magnitude)) return false;
    }
    return true;
}

}  // namespace

PackedShape make_packed_shape(const Kernels& kernels, BlockType type, int column_count, int64_t tile_count) {
    return {type, kernels.get_matmul_kernel(type).input_format, column_count, kernels.rows_per_panel, tile_count};
}

std::vector<const Kernels*> list_supported_kernels() {
    std::vector<const Kernels*> candidates;
#if defined(__x86_64__)
    const bool avx2 = os::has_cpu_feature(os::CpuFeature::Avx2);
    const bool avx512 = avx2 && os::has_cpu_feature(os::CpuFeature::Avx512);
    if (avx512 && os::has_cpu_feature(os::CpuFeature::Avx512Vnni)) candidates.push_back(&avx512_vnni_kernels);
    if (avx512) candidates.push_back(&avx512_kernels);
    if (avx2 && os::has_cpu_feature(os::CpuFeature::AvxVnni)) candidates.push_back(&avx_vnni_kernels);
    if (avx2) candidates.push_back(&avx2_kernels);
#elif defined(__aarch64__)
    const bool dotprod = os::has_cpu_feature(os::CpuFeature::NeonDotProduct);
    if (dotprod && os::has_cpu_feature(os::CpuFeature::NeonI8mm)) candidates.push_back(&neon_i8mm_kernels);
    if (dotprod) candidates.push_back(&neon_dotprod_kernels);
    candidates.push_back(&neon_kernels);
#endif
    candidates.push_back(&portable_kernels);
    return candidates;
}

const Kernels& select_kernels(const LogSink& log) {
    using enum BlockType;
    const std::string requested_isa = os::get_env("RUNNEL_ISA").value_or("");
    std::string supported_names;
    for (const Kernels* kernels : list_supported_kernels()) {
        supported_names += (supported_names.empty() ? "" : ", ") + std::string(kernels->name);
        if (!requested_isa.empty() && kernels->name != requested_isa) continue;
        const auto passes_self_test = [&](BlockType type) { return matches_reference_matmul(*kernels, type); };
        if (std::ranges::all_of(std::array{Q4_0, Q6_K, Q8_0, F16}, passes_self_test)) return *kernels;
        log(std::format("the {} kernels failed the self-test on this processor and are disabled", kernels->name));
    }
    throw_error("no usable kernels for RUNNEL_ISA={}; this processor has {}", requested_isa, supported_names);
}

}  // namespace runnel::cpu
