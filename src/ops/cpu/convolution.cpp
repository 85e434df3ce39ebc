#include <algorithm>

#include "base/arithmetic.h"
#include "ops/cpu/cpu_backend.h"

namespace runnel {
namespace {

/// Each position depends on earlier ones, so the work is split across threads by channel.
void convolve_channels(ConstRows bcv, const GatedConvolution& conv, std::span<const SequenceSlice> slices,
                       int first_channel, int channel_count, Rows out) {
    const int hidden_size = out.column_count;
    for (const SequenceSlice& slice : slices) {
        for (int i = 0; i < slice.row_count; ++i) {
            const float* const b = &bcv[slice.first_row + i][first_channel];
            const float* const c = b + hidden_size;
            const float* const v = c + hidden_size;
            const auto get_state_row = [&](int distance) {
                return slice.conv_state + conv.ring.get_row_offset(slice.position + i - distance) + first_channel;
            };
            float* const gated = get_state_row(0);
            float* const y = &out[slice.first_row + i][first_channel];
            for (int k = 0; k < channel_count; ++k) gated[k] = b[k] * v[k];
            std::fill_n(y, channel_count, 0.0F);
            for (int tap = 0; tap < conv.kernel_size; ++tap) {
                const float* const input = get_state_row(conv.kernel_size - 1 - tap);
                const float* const weights = &conv.weights[tap * hidden_size + first_channel];
                for (int k = 0; k < channel_count; ++k) y[k] += weights[k] * input[k];
            }
            for (int k = 0; k < channel_count; ++k) y[k] *= c[k];
        }
    }
}

}  // namespace

void CpuBackend::apply_gated_conv(MatmulInput x, const GatedConvolution& conv, std::span<const SequenceSlice> slices,
                                  Rows out) {
    if (out.row_count == 0) return;
    const Matrix& matrix = conv.input;
    const int hidden_size = out.column_count;
    const Rows bcv = gates_.resize(out.row_count, 3 * hidden_size);
    const Blocks blocks = partition_rows(out.row_count, matrix);
    if (blocks.size() > 1 || hidden_size % output_tile_size != 0) {
        project(x, {{matrix, bcv}});
        const int slice_size = round_up(ceil_div(hidden_size, 2 * get_pool().size()), 16);
        return get_pool().parallel_for(ceil_div(hidden_size, slice_size), [&](int task, int /*thread*/) {
            const int first = task * slice_size;
            convolve_channels(bcv, conv, slices, first, std::min(slice_size, hidden_size - first), out);
        });
    }
    // With all rows in one block, a task computes B, C and v for its own channels and needs no barrier.
    prepare_input(x, {}, blocks, std::array{&matrix});
    const int tile_count = hidden_size / output_tile_size;
    get_pool().parallel_for(tile_count, [&](int output_tile, int /*thread*/) {
        for (int part = 0; part < 3; ++part)
            write_tiles(matrix, {part * tile_count + output_tile}, get_packed_input(matrix), blocks[0], bcv, false);
        convolve_channels(bcv, conv, slices, output_tile * output_tile_size, output_tile_size, out);
    });
}

void CpuBackend::apply_gated_conv2d(ConstRows gates, int grid_width, const Conv2dKernel& kernel, int first_patch,
                                    Rows out) {
    const int hidden_size = out.column_count;
    const int tap_count = kernel.size * kernel.size;
    for_each_row(out.row_count, tap_count * hidden_size, [&](int i) {
        const int patch = first_patch + i;
        float* const sums = out[i].data();
        std::fill_n(sums, hidden_size, 0.0F);
        for (int tap = 0; tap < tap_count; ++tap) {
            const int x = patch % grid_width + tap % kernel.size - kernel.size / 2;
            const int y = patch / grid_width + tap / kernel.size - kernel.size / 2;
            if (x < 0 || x >= grid_width || y < 0 || y * grid_width >= gates.row_count) continue;
            const float* const b = gates[y * grid_width + x].data();
            const float* const v = b + 2 * hidden_size;
            const float* const weights = &kernel.weights[tap * hidden_size];
            for (int k = 0; k < hidden_size; ++k) sums[k] += weights[k] * (b[k] * v[k]);
        }
        const float* const c = &gates[patch][hidden_size];
        for (int k = 0; k < hidden_size; ++k) sums[k] *= c[k];
    });
}

}  // namespace runnel
