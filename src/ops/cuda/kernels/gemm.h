#pragma once

// A GEMM for groups of up to 16 rows, fused with an input RMS norm and an Epilogue.
//
// A block computes one weight tile. Its warps take the column steps round-robin, and their sums are added in warp
// order, so the result is batch-invariant. Weights are not rounded: float weights are multiplied by activations with 22
// significant bits, and quantized codes are multiplied by BF16 activations and scaled afterward.

#include "ops/cuda/kernels/activation.h"
#include "ops/cuda/kernels/convolution.h"
#include "ops/cuda/kernels/weight_fragment.h"

namespace runnel::cuda {

/// A block has warps_per_block warps for every rows_per_warp input rows.
constexpr int rows_per_warp = 8;

RUNNEL_DEVICE int get_warp_row() {
    return get_warp_id() / warps_per_block;
}

RUNNEL_DEVICE int get_first_step() {
    return get_warp_id() % warps_per_block;
}

/// Prefetches a warp's weights into L2 several steps ahead, which keeps about 32 KB per block in flight.
class Prefetcher {
public:
    RUNNEL_DEVICE Prefetcher(const PackedMatrix& matrix, const std::byte* tile)
        : step_count_(matrix.step_count), lookahead_steps_(warps_per_block * (is_float_format(matrix.format) ? 1 : 3)) {
        constexpr int cache_line_bytes = 128;
        if (is_float_format(matrix.format)) {
            stride_ = matrix.step_bytes / weight_tile_rows;
            cache_line_ = tile + (get_lane_id() / 2 * step_count_ * stride_ + get_lane_id() % 2 * cache_line_bytes);
        } else {
            stride_ = matrix.step_bytes;
            cache_line_ = tile + min(get_lane_id() * cache_line_bytes, stride_ - 1);
        }
    }

    RUNNEL_DEVICE void start() const {
#pragma unroll 1
        for (int step = get_first_step(); step < lookahead_steps_; step += warps_per_block) fetch(step);
    }
    RUNNEL_DEVICE void advance(int step) const { fetch(step + lookahead_steps_); }

private:
    RUNNEL_DEVICE void fetch(int step) const {
        if (step < step_count_) prefetch_to_l2(cache_line_ + step * stride_);
    }

    const std::byte* cache_line_;
    int stride_;
    int step_count_;
    int lookahead_steps_;
};

/// Accumulates one warp's column steps of a weight tile.
struct WarpGemm {
    const float* x;  ///< the input row of the lane's quad
    const float* norm_weight;
    Accumulator sums{};
    float square_sum = 0;

    template <typename Layout>
    RUNNEL_DEVICE void multiply(const std::byte* tile, int step_count, const Prefetcher& prefetcher) {
#pragma unroll 1
        for (int step = get_first_step(); step < step_count; step += warps_per_block) {
            prefetcher.advance(step);
            const WeightFragment<Layout> upper(tile, step_count, step, get_quad(), get_quad_lane());
            const WeightFragment<Layout> lower(tile, step_count, step, get_quad() + 8, get_quad_lane());
            const auto get_activations = [&](int unit) {
                return load_activations(step * columns_per_step + Layout::get_column(unit, get_quad_lane()));
            };
            if constexpr (Layout::is_quantized) {
                accumulate_quantized(upper, lower, get_activations);
            } else {
                accumulate_floats(upper, lower, get_activations);
            }
        }
    }

private:
    /// Applies the norm weight. The RMS scale is applied later, in reduce_output.
    RUNNEL_DEVICE Float4 load_activations(int column) {
        Float4 values = load<Float4>(x + column);
        if (norm_weight == nullptr) return values;
        const Float4 norm_weights = load<Float4>(norm_weight + column);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            square_sum = fmaf(values[i], values[i], square_sum);
            values[i] *= norm_weights[i];
        }
        return values;
    }

    template <typename Layout, typename GetActivations>
    RUNNEL_DEVICE void accumulate_floats(const WeightFragment<Layout>& upper, const WeightFragment<Layout>& lower,
                                         const GetActivations& get_activations) {
#pragma unroll
        for (int unit = 0; unit < units_per_step; ++unit) {
            const Float4 upper_weights = upper.get_weights(unit);
            const Float4 lower_weights = lower.get_weights(unit);
            const Float4 values = get_activations(unit);
            Accumulator partial_sums{};  // tensor cores truncate, so accumulation chains are kept short
#pragma unroll
            for (int i = 0; i < 4; i += 2) {
                const SplitTf32Pair b(values[i], values[i + 1]);
                Pair<float> a_upper{upper_weights[i], upper_weights[i + 1]};
                Pair<float> a_lower{lower_weights[i], lower_weights[i + 1]};
                if constexpr (Layout::format == PackedFormat::F32) {
                    const SplitTf32Pair split_upper(upper_weights[i], upper_weights[i + 1]);
                    const SplitTf32Pair split_lower(lower_weights[i], lower_weights[i + 1]);
                    mma_tf32(partial_sums, split_upper.low, split_lower.low, b.high);
                    a_upper = split_upper.high;
                    a_lower = split_lower.high;
                }
                mma_tf32(partial_sums, a_upper, a_lower, b.low);
                mma_tf32(partial_sums, a_upper, a_lower, b.high);
            }
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[i] += partial_sums[i];
        }
    }

    template <typename Layout, typename GetActivations>
    RUNNEL_DEVICE void accumulate_quantized(const WeightFragment<Layout>& upper, const WeightFragment<Layout>& lower,
                                            const GetActivations& get_activations) {
        using Scales = typename Layout::Scales;
        const Pair<uint32_t> ones{bfloat_ones, bfloat_ones};
#pragma unroll
        for (int first_unit = 0; first_unit < units_per_step; first_unit += Scales::units_per_scale) {
            Accumulator partial_sums{};
            Accumulator activation_sums{};
#pragma unroll
            for (int unit = first_unit; unit < first_unit + Scales::units_per_scale; ++unit) {
                const Float4 values = get_activations(unit);
                const Pair<uint32_t> b{pack_bfloat2(values[0], values[1]), pack_bfloat2(values[2], values[3])};
                mma_bf16(partial_sums, upper.get_codes(unit), lower.get_codes(unit), b);
                if constexpr (Scales::has_minimum) mma_bf16(activation_sums, ones, ones, b);
            }
            const Pair<ScaleAndMinimum> scales{upper.get_scales(first_unit), lower.get_scales(first_unit)};
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sums[i] = fmaf(scales[i / 2].scale, partial_sums[i], sums[i]);
                if constexpr (Scales::has_minimum) sums[i] = fmaf(-scales[i / 2].minimum, activation_sums[i], sums[i]);
            }
        }
    }
};

/// One block's work: one tile of one part, or the same tile of every part, for one group of rows.
template <int max_rows>
class BlockGemm {
public:
    /// Consecutive blocks share a weight tile, so only the first block reads it from DRAM.
    RUNNEL_DEVICE explicit BlockGemm(const GemmArgs& args)
        : a_(args), group_(get_block_id() % a_.group_count), tile_(get_block_id() / a_.group_count) {
        if (a_.epilogue == Epilogue::SwiGlu || a_.epilogue == Epilogue::Convolve) {
            part_count_ = a_.part_count;
        } else {
            for (; tile_ >= a_.parts[first_part_].tile_count; ++first_part_) tile_ -= a_.parts[first_part_].tile_count;
        }
    }

    RUNNEL_DEVICE void run() {
        const bool has_static_weights = a_.route_groups == nullptr && get_part(0).output_tiles == nullptr;
        if (has_static_weights) start_prefetching();
        await_inputs();
        if (a_.route_groups != nullptr) expert_ = a_.route_groups[group_].expert;
        if (expert_ < 0) return;
        if (get_part(0).output_tiles != nullptr) tile_ = 2 * get_part(0).output_tiles[tile_ / 2] + tile_ % 2;
        if (!has_static_weights) start_prefetching();

#pragma unroll 1
        for (int i = 0; i < part_count_; ++i) multiply_part(i);
        __syncthreads();
        const int local_row = get_thread_id() / weight_tile_rows;
        const int row = local_row < max_rows ? get_output_row(local_row) : -1;
        const int output = tile_ * weight_tile_rows + get_thread_id() % weight_tile_rows;
        if (row >= 0 && output < get_part(0).matrix.row_count) apply_epilogue(local_row, row, output);
    }

private:
    struct Shared {
        float sums[max_parts][warps_per_block][max_rows][weight_tile_rows + 4];  // the padding avoids bank conflicts
        float square_sums[max_parts][warps_per_block][max_rows];
    };

    RUNNEL_DEVICE const GemmPart& get_part(int i) const { return a_.parts[first_part_ + i]; }

    RUNNEL_DEVICE const std::byte* locate_weights(int i) const {
        const PackedMatrix& matrix = get_part(i).matrix;
        return matrix.data + (size_t{1} * expert_ * matrix.count_tiles() + tile_) * matrix.get_tile_bytes();
    }

    RUNNEL_DEVICE void start_prefetching() const {
#pragma unroll 1
        for (int i = 0; i < part_count_; ++i) Prefetcher(get_part(i).matrix, locate_weights(i)).start();
    }

    /// Returns the output row for row `local_row` of the group, or -1 if the group has no such row.
    RUNNEL_DEVICE int get_output_row(int local_row) const {
        if (a_.route_groups != nullptr) return a_.route_groups[group_].routes[local_row];
        const int row = group_ * rows_per_group + local_row;
        return row < a_.x.row_count ? row : -1;
    }

    RUNNEL_DEVICE void multiply_part(int i) const {
        const int first_row = rows_per_warp * get_warp_row();
        // A quad without a row recomputes the group's first row, which avoids a branch in the inner loop.
        const int output_row = get_output_row(first_row + get_quad());
        const int row = (output_row >= 0 ? output_row : get_output_row(0)) / a_.routes_per_input;
        WarpGemm warp{a_.x.data + size_t{1} * row * a_.x.stride, a_.x.norm_weight};
        const PackedMatrix& matrix = get_part(i).matrix;
        const std::byte* const tile = locate_weights(i);
        const Prefetcher prefetcher(matrix, tile);
        dispatch_layout(matrix.format,
                        [&]<typename Layout>(Layout) { warp.multiply<Layout>(tile, matrix.step_count, prefetcher); });

        auto& shared = get_shared_storage<Shared>();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
            shared.sums[i][get_first_step()][first_row + 2 * get_quad_lane() + k % 2][get_quad() + 8 * (k / 2)] =
                warp.sums[k];
        }
        const float square_sum = warp_reduce_sum<4>(warp.square_sum);
        if (get_quad_lane() == 0) shared.square_sums[i][get_first_step()][first_row + get_quad()] = square_sum;
    }

    RUNNEL_DEVICE float reduce_output(int i, int local_row, int output) const {
        const auto& shared = get_shared_storage<Shared>();
        float sum = 0;
        float square_sum = 0;
        for (int warp = 0; warp < warps_per_block; ++warp) {
            sum += shared.sums[i][warp][local_row][output % weight_tile_rows];
            square_sum += shared.square_sums[i][warp][local_row];
        }
        sum *= get_part(i).matrix.scale;
        if (a_.x.norm_weight != nullptr) sum *= compute_rms_scale(square_sum, a_.x.column_count, a_.x.epsilon);
        return get_part(i).matrix.bias != nullptr ? sum + get_part(i).matrix.bias[output] : sum;
    }

    RUNNEL_DEVICE void apply_epilogue(int local_row, int row, int output) const {
        const auto locate_output = [&](int i) {
            return get_part(i).out + size_t{1} * row * get_part(i).out_stride + output;
        };
        if (a_.epilogue == Epilogue::Convolve) {
            for (int i = 0; i < part_count_; ++i) *locate_output(i) = reduce_output(i, local_row, output);
        } else if (a_.epilogue == Epilogue::Add) {
            *locate_output(0) += reduce_output(0, local_row, output);
        } else {
            *locate_output(0) = apply_activation(a_.epilogue, reduce_output(0, local_row, output),
                                                 part_count_ > 1 ? reduce_output(1, local_row, output) : 0);
        }
    }

    const GemmArgs& a_;
    int group_;
    int tile_;
    int first_part_ = 0;
    int part_count_ = 1;
    int expert_ = 0;
};

template <int max_rows>
RUNNEL_DEVICE void run_gemm(const GemmArgs& a) {
    BlockGemm<max_rows>(a).run();
    if (a.epilogue != Epilogue::Convolve) return;
    // Convolve has only one row group, so this block has just written B, C and v of its channels for every row.
    __syncthreads();
    const int row = get_thread_id() / weight_tile_rows;
    const int channel = get_block_id() * weight_tile_rows + get_thread_id() % weight_tile_rows;
    if (row < a.x.row_count) convolve_channel(a.convolution, row, channel);
}

}  // namespace runnel::cuda
