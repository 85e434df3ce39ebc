#pragma once

#include "ops/cuda/kernels/warp.h"

namespace runnel::cuda {

/// Computes one channel of one row of the gated causal convolution.
/// Threads need no synchronization. Each writes its own output and ring entry, unless the slice is long enough to
/// overwrite the state that its first rows read. In that case the first row's thread does those reads, then the writes.
RUNNEL_DEVICE void convolve_channel(const ConvolveArgs& a, int row, int channel) {
    // Returns this channel of B, C or v for `index` 0, 1 or 2.
    const auto get_gate = [&](int gate_row, int index) {
        return a.gates[size_t{1} * (3 * gate_row + index) * a.ring.channel_count + channel];
    };
    const RowMetadata meta = a.metadata[row];
    const int state_length = a.kernel_size - 1;
    const auto get_row = [&](int position) { return row + position - meta.position; };
    const auto locate_state = [&](int position) { return meta.conv_state + a.ring.get_row_offset(position) + channel; };
    const auto get_input = [&](int position) {
        if (position < meta.slice_start) return *locate_state(position);
        return get_gate(get_row(position), 0) * get_gate(get_row(position), 2);
    };
    const auto write_output = [&](int position) {
        constexpr int batch_size = 4;  // loads in flight
        float sum = 0;
#pragma unroll 1
        for (int first_tap = 0; first_tap < a.kernel_size; first_tap += batch_size) {
            std::array<Pair<float>, batch_size> terms{};
#pragma unroll
            for (int i = 0; i < batch_size; ++i) {
                const int tap = first_tap + i;
                if (tap >= a.kernel_size) continue;
                terms[i] = {a.weights[tap * a.ring.channel_count + channel], get_input(position - state_length + tap)};
            }
#pragma unroll
            for (int i = 0; i < batch_size; ++i) sum += terms[i][0] * terms[i][1];
        }
        a.out[size_t{1} * get_row(position) * a.ring.channel_count + channel] = sum * get_gate(get_row(position), 1);
    };

    const int first_stored = max(meta.slice_start, meta.slice_end - a.ring.row_count);
    const bool wraps = meta.slice_end - meta.slice_start + state_length > a.ring.row_count;
    const auto overwrites_state = [&](int position) {
        return wraps && (position - meta.slice_start + state_length) % a.ring.row_count < state_length;
    };
    if (!wraps || meta.position >= meta.slice_start + state_length) write_output(meta.position);
    if (meta.position >= first_stored && !overwrites_state(meta.position)) {
        *locate_state(meta.position) = get_input(meta.position);
    }
    if (!wraps || meta.position != meta.slice_start) return;
#pragma unroll 1
    for (int position = meta.slice_start; position < min(meta.slice_start + state_length, meta.slice_end); ++position) {
        write_output(position);
    }
#pragma unroll 1
    for (int position = first_stored; position < meta.slice_end; ++position) {
        if (overwrites_state(position)) *locate_state(position) = get_input(position);
    }
}

/// Runs with one thread per channel and blocks_per_row blocks per row.
RUNNEL_DEVICE void convolve_rows(const ConvolveArgs& a) {
    await_inputs();
    const int blocks_per_row = ceil_div<int>(a.ring.channel_count, threads_per_block);
    const int channel = get_block_id() % blocks_per_row * threads_per_block + get_thread_id();
    if (channel < a.ring.channel_count) convolve_channel(a, get_block_id() / blocks_per_row, channel);
}

/// Computes the gated 2D convolution, with one thread per patch and channel.
RUNNEL_DEVICE void convolve_patches(const ConvolveGridArgs& a) {
    await_inputs();
    if (get_global_id() / a.channel_count >= a.patch_count) return;
    const int patch = a.first_patch + static_cast<int>(get_global_id() / a.channel_count);
    const auto channel = static_cast<int>(get_global_id() % a.channel_count);
    const auto locate_gates = [&](int index) { return a.gates + size_t{3} * index * a.channel_count + channel; };
    float sum = 0;
#pragma unroll 1
    for (int tap = 0; tap < a.kernel_size * a.kernel_size; ++tap) {
        const int x = patch % a.grid_width + tap % a.kernel_size - a.kernel_size / 2;
        const int y = patch / a.grid_width + tap / a.kernel_size - a.kernel_size / 2;
        if (x < 0 || x >= a.grid_width || y < 0 || y >= a.grid_height) continue;
        const float* const b = locate_gates(y * a.grid_width + x);
        sum += a.weights[tap * a.channel_count + channel] * (b[0] * b[2 * a.channel_count]);
    }
    a.out[get_global_id()] = sum * locate_gates(patch)[a.channel_count];
}

}  // namespace runnel::cuda
