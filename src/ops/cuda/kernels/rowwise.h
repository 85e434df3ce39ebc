#pragma once

// Elementwise and row-wise kernels. Unless noted otherwise, a kernel has one thread per output value.

#include "ops/cuda/kernels/activation.h"
#include "ops/cuda/kernels/weight_fragment.h"

namespace runnel::cuda {

RUNNEL_DEVICE void write_angles(const AnglesArgs& a) {
    await_inputs();
    const int64_t row = get_global_id() / a.pair_count;
    const auto pair = static_cast<int>(get_global_id() % a.pair_count);
    if (row >= a.row_count) return;
    // Range reduction is done in double precision, because sinf would use local memory for large angles.
    constexpr double periods_per_radian = 0.15915494309189535;
    const double periods = periods_per_radian * (static_cast<float>(a.metadata[row].position) * a.frequencies[pair]);
    float* const cosine = a.out + 2 * row * a.pair_count + pair;
    sincospif(static_cast<float>(2 * (periods - rint(periods))), cosine + a.pair_count, cosine);
}

/// Applies an RMS norm or layer norm, with one block per row or head.
RUNNEL_DEVICE void normalize_row(const NormArgs& a) {
    await_inputs();
    const size_t start = size_t{1} * get_block_id() * a.size;
    const float* const x = a.x + start;
    float mean = 0;
    if (a.bias != nullptr) {
        for (int i = get_thread_id(); i < a.size; i += threads_per_block) mean += x[i];
        mean = block_reduce_sum(mean) / static_cast<float>(a.size);
    }
    float square_sum = 0;
    for (int i = get_thread_id(); i < a.size; i += threads_per_block) square_sum += (x[i] - mean) * (x[i] - mean);
    const float scale = compute_rms_scale(block_reduce_sum(square_sum), a.size, a.epsilon);
    for (int i = get_thread_id(); i < a.size; i += threads_per_block) {
        const float value = (x[i] - mean) * scale * a.weight[i] + (a.bias != nullptr ? a.bias[i] : 0);
        a.out[start + i] = a.accumulate != 0 ? a.out[start + i] + value : value;
    }
}

RUNNEL_DEVICE void gate_value(const GateArgs& a) {
    await_inputs();
    if (get_global_id() < a.size) a.x[get_global_id()] *= 1 / (1 + expf(-a.gates[get_global_id() / a.head_size]));
}

RUNNEL_DEVICE void copy_values(const CopyArgs& a) {
    await_inputs();
    const int64_t row = get_global_id() / a.padded_column_count;
    const int64_t column = get_global_id() % a.padded_column_count;
    if (row < a.row_count)
        a.destination[row * a.destination_stride + column] =
            column < a.column_count ? a.source[row * a.column_count + column] : 0;
}

/// Runs with one thread per column, because the source and destination rows may overlap.
RUNNEL_DEVICE void move_column(const MoveArgs& a) {
    await_inputs();
    if (get_global_id() >= a.column_count) return;
    for (int64_t i = get_global_id(); i < int64_t{a.row_count} * a.column_count; i += a.column_count)
        a.destination[i] = a.source[i];
}

RUNNEL_DEVICE void add_bias_value(const BiasArgs& a) {
    await_inputs();
    if (get_global_id() / a.column_count < a.row_count)
        a.out[get_global_id()] += a.bias[get_global_id() % a.column_count];
}

/// Runs with one thread per WeightFragment.
RUNNEL_DEVICE void dequantize_fragment(const DequantizeArgs& a) {
    await_inputs();
    const int step_count = a.matrix.step_count;
    const int64_t out_row = get_global_id() / 4 / step_count;
    const auto step = static_cast<int>(get_global_id() / 4 % step_count);
    if (out_row >= a.row_count) return;
    const int row = a.ids != nullptr ? a.ids[out_row] : static_cast<int>(out_row);
    dispatch_layout(a.matrix.format, [&]<typename Layout>(Layout) {
        const std::byte* const tile = a.matrix.data + row / weight_tile_rows * a.matrix.get_tile_bytes();
        const WeightFragment<Layout> fragment(tile, step_count, step, row % weight_tile_rows, get_quad_lane());
#pragma unroll
        for (int unit = 0; unit < units_per_step; ++unit) {
            const Float4 weights = fragment.get_weights(unit);
            const int column = step * columns_per_step + Layout::get_column(unit, get_quad_lane());
            if (a.f16_out != nullptr) {
                *reinterpret_cast<Half4*>(a.f16_out + out_row * step_count * columns_per_step + column) = {
                    {pack_clamped_half2(weights[0], weights[1]), pack_clamped_half2(weights[2], weights[3])}};
                continue;
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                if (column + i < a.column_count)
                    a.f32_out[out_row * a.column_count + column + i] = weights[i] * a.matrix.scale;
            }
        }
    });
}

/// Loads four columns of `row`, with zeros from `column_count` on. `first_column` must be a multiple of 4.
RUNNEL_DEVICE Float4 load_columns(const float* row, int first_column, int column_count) {
    if (column_count % 4 == 0) return first_column < column_count ? load<Float4>(row + first_column) : Float4{};
    Float4 values{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if (first_column + i < column_count) values[i] = row[first_column + i];
    }
    return values;
}

/// Runs with one block per row.
RUNNEL_DEVICE void convert_row_to_f16(const ConvertArgs& a) {
    await_inputs();
    const size_t start = size_t{1} * get_block_id() * a.x.stride;
    const float* const x = a.x.data + start;
    float scale = 1;
    if (a.x.norm_weight != nullptr) {
        float square_sum = 0;
        for (int column = 4 * get_thread_id(); column < a.x.column_count; column += 4 * threads_per_block) {
            for (const float v : load_columns(x, column, a.x.column_count)) square_sum = fmaf(v, v, square_sum);
        }
        scale = compute_rms_scale(block_reduce_sum(square_sum), a.x.column_count, a.x.epsilon);
    }
    // The second operand is the SwiGLU gate or the norm weight.
    const float* const operand = a.gate != nullptr ? a.gate + start : a.x.norm_weight;
    uint16_t* const out = a.out + size_t{1} * get_block_id() * a.out_stride;
    for (int column = 4 * get_thread_id(); column < a.out_stride; column += 4 * threads_per_block) {
        Float4 values = load_columns(x, column, a.x.column_count);
        const Float4 operands = operand != nullptr ? load_columns(operand, column, a.x.column_count) : Float4{};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            values[i] = a.x.norm_weight != nullptr ? values[i] * scale * operands[i]
                                                   : apply_activation(a.activation, values[i], operands[i]);
        }
        *reinterpret_cast<Half4*>(out + column) = {
            {pack_clamped_half2(values[0], values[1]), pack_clamped_half2(values[2], values[3])}};
    }
}

/// Runs with one warp per output tile.
RUNNEL_DEVICE void reduce_argmax(const ArgmaxArgs& a) {
    await_inputs();
    const int64_t tile_index = get_global_id() / warp_size;
    if (tile_index >= a.output_tile_count) return;
    const int index = min(a.output_tiles[tile_index] * warp_size + get_lane_id(), a.column_count - 1);
    const unsigned long long best =
        warp_reduce_max(make_sort_key(a.logits[index], a.tokens != nullptr ? a.tokens[index] : index));
    if (get_lane_id() == 0 && best > __ldcg(a.best)) atomicMax(a.best, best);
}

}  // namespace runnel::cuda
