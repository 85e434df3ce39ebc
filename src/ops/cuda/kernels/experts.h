#pragma once

// Mixture of experts: routes rows and combines the experts' outputs, without host synchronization.

#include "ops/cuda/kernels/warp.h"

namespace runnel::cuda {

/// Selects the experts of `row` in descending score order; ties go to the lower index. All lanes of a warp must
/// participate. Each route is appended to its expert's queue in arbitrary order, which does not affect the results.
RUNNEL_DEVICE void select_experts(const RouteArgs& a, int row, int* queue_lengths) {
    const auto get_score = [&](int expert) {
        return 1 / (1 + expf(-a.scores[size_t{1} * row * a.expert_count + expert]));
    };
    unsigned long long previous_key = ~0ULL;
    float score_sum = 0;
    for (int route = row * a.top_k; route < (row + 1) * a.top_k; ++route) {
        unsigned long long best = 0;
        for (int expert = get_lane_id(); expert < a.expert_count; expert += warp_size) {
            const unsigned long long key = make_sort_key(get_score(expert) + a.bias[expert], max_experts - expert);
            if (key < previous_key) best = max(best, key);
        }
        previous_key = warp_reduce_max(best);
        if (get_lane_id() != 0) continue;
        const int expert = max_experts - static_cast<int>(static_cast<uint32_t>(previous_key));
        a.choices[2 * route] = expert;
        a.choices[2 * route + 1] = atomicAdd(&queue_lengths[expert], 1);
        a.weights[route] = get_score(expert);
        score_sum += get_score(expert);
    }
    if (get_lane_id() != 0) return;
    for (int route = row * a.top_k; route < (row + 1) * a.top_k; ++route) {
        a.weights[route] = a.scale * a.weights[route] / (a.normalizes_weights != 0 ? score_sum + 1e-6F : 1);
    }
}

/// Routes all rows and splits each expert's queue into RouteGroups. Runs as one block with one thread per expert.
RUNNEL_DEVICE void route_rows(const RouteArgs& a) {
    constexpr int thread_count = max_experts;
    static_assert(kernel::route.thread_count == thread_count);
    struct Shared {
        int queue_lengths[max_experts];
        int first_groups[max_experts];
        int group_count;
    };
    auto& shared = get_shared_storage<Shared>();
    const int thread = get_thread_id();

    await_inputs();
    shared.queue_lengths[thread] = 0;
    if (thread == 0) shared.group_count = 0;
    for (int i = thread; i < a.group_count; i += thread_count) a.route_groups[i].expert = -1;
    for (int i = thread; i < a.group_count * rows_per_group; i += thread_count)
        a.route_groups[i / rows_per_group].routes[i % rows_per_group] = -1;
    __syncthreads();
    for (int row = get_warp_id(); row < a.row_count; row += thread_count / warp_size)
        select_experts(a, row, shared.queue_lengths);
    __syncthreads();
    if (const int group_count = ceil_div<int>(shared.queue_lengths[thread], rows_per_group); group_count > 0) {
        shared.first_groups[thread] = atomicAdd(&shared.group_count, group_count);
        for (int i = 0; i < group_count; ++i) a.route_groups[shared.first_groups[thread] + i].expert = thread;
    }
    __syncthreads();
    for (int route = thread; route < a.row_count * a.top_k; route += thread_count) {
        const int queue_index = a.choices[2 * route + 1];
        a.route_groups[shared.first_groups[a.choices[2 * route]] + queue_index / rows_per_group]
            .routes[queue_index % rows_per_group] = route;
    }
}

/// Adds the weighted expert outputs to a.out, with one thread per element.
RUNNEL_DEVICE void combine_expert_outputs(const CombineArgs& a) {
    await_inputs();
    if (get_global_id() >= a.value_count) return;
    const int64_t row = get_global_id() / a.column_count;
    float sum = a.out[get_global_id()];
    for (int64_t route = row * a.top_k; route < (row + 1) * a.top_k; ++route) {
        sum += a.weights[route] * a.results[route * a.column_count + get_global_id() % a.column_count];
    }
    a.out[get_global_id()] = sum;
}

}  // namespace runnel::cuda
