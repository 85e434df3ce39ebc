// Row-wise operations. They take a small fraction of the time, so they rely on the compiler's auto-vectorization.

#include <algorithm>
#include <cmath>

#include "ops/cpu/cpu_backend.h"
#include "ops/cpu/norms.h"

namespace runnel {

void CpuBackend::apply_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) {
    const size_t head_size = norm.weight.size();
    for_each_row(x.row_count, x.column_count, [&](int row) {
        for (size_t offset = 0; offset < x[row].size(); offset += head_size) {
            const std::span<const float> source = x[row].subspan(offset, head_size);
            cpu::apply_norm_weight(source, cpu::compute_rms_scale(source, norm), norm.weight.data(), &out[row][offset]);
        }
    });
}

void CpuBackend::add_rms_norm(ConstRows x, const RmsNorm& norm, Rows out) {
    for_each_row(x.row_count, x.column_count, [&](int row) {
        const std::span<const float> source = x[row];
        float* const y = out[row].data();
        const float scale = cpu::compute_rms_scale(source, norm);
        for (size_t i = 0; i < source.size(); ++i) y[i] += source[i] * scale * norm.weight[i];
    });
}

ConstRows CpuBackend::apply_input_norm(MatmulInput x) {
    if (x.norm == nullptr) return x.rows;
    const Rows out = normalized_.resize(x.rows.row_count, x.rows.column_count);
    apply_rms_norm(x.rows, *x.norm, out);
    return out;
}

void CpuBackend::apply_layer_norm(ConstRows x, const LayerNorm& norm, Rows out) {
    for_each_row(x.row_count, x.column_count, [&](int row) {
        const std::span<const float> source = x[row];
        float* const y = out[row].data();
        const float mean = cpu::compute_mean(source, [](float v) { return v; });
        const float variance = cpu::compute_mean(source, [mean](float v) { return (v - mean) * (v - mean); });
        const float scale = 1 / std::sqrt(variance + norm.epsilon);
        for (size_t i = 0; i < source.size(); ++i) y[i] = (source[i] - mean) * scale * norm.weight[i] + norm.bias[i];
    });
}

void CpuBackend::copy_rows(ConstRows x, Rows out, int first_column) {
    for_each_row(x.row_count, x.column_count, [&](int row) { std::ranges::copy(x[row], &out[row][first_column]); });
}

void CpuBackend::move_rows(Rows x, int source_row, int row_count, int destination_row) {
    if (source_row != destination_row)
        std::copy(x[source_row].data(), x[source_row + row_count].data(), x[destination_row].data());
}

void CpuBackend::apply_head_gates(Rows x, ConstRows gates) {
    const int head_size = x.column_count / gates.column_count;
    for_each_row(x.row_count, x.column_count, [&](int row) {
        for (int head = 0; head < gates.column_count; ++head) {
            const float factor = 1 / (1 + std::exp(-gates[row][head]));
            for (float& value : x[row].subspan(head * head_size, head_size)) value *= factor;
        }
    });
}

void CpuBackend::compute_rope_angles(std::span<const SequenceSlice> slices, std::span<const float> frequencies,
                                     Rows out) {
    const int pair_count = out.column_count / 2;
    for (const SequenceSlice& slice : slices) {
        for_each_row(slice.row_count, 16 * out.column_count, [&](int i) {
            for (int j = 0; j < pair_count; ++j) {
                const float angle = static_cast<float>(slice.position + i) * frequencies[j];
                out[slice.first_row + i][j] = std::cos(angle);
                out[slice.first_row + i][pair_count + j] = std::sin(angle);
            }
        });
    }
}

}  // namespace runnel
