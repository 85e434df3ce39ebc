#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/cpu/cpu_backend.h"

namespace runnel {
namespace {

/// Converts one row of router logits to `router.top_k` routes, best first. Ties go to the lowest expert index.
void select_experts(std::span<float> scores, const Router& router, std::span<ExpertRoute> routes) {
    for (float& score : scores) score = 1 / (1 + std::exp(-score));
    float total = 0;
    for (auto route = routes.begin(); route != routes.end(); ++route) {
        int best = -1;
        for (int expert = 0; expert < static_cast<int>(scores.size()); ++expert) {
            if (best >= 0 && !(scores[expert] + router.bias[expert] > scores[best] + router.bias[best])) continue;
            if (!std::ranges::contains(routes.begin(), route, expert, &ExpertRoute::expert)) best = expert;
        }
        *route = {best, scores[best]};
        total += scores[best];
    }
    for (ExpertRoute& route : routes)
        route.weight = router.scale * route.weight / (router.normalizes_weights ? total + 1e-6F : 1);
}

}  // namespace

/// Groups rows by expert, so that each expert's weights are read once for all of its rows.
void CpuBackend::add_experts(MatmulInput x, const Router& router, const FeedForward& experts, Rows out) {
    const ConstRows rows = apply_input_norm(x);
    if (rows.row_count == 0) return;
    const Rows scores = router_scores_.resize(rows.row_count, router.gate.row_count);
    project(rows, {{router.gate, scores}});
    const size_t route_count = static_cast<size_t>(rows.row_count) * router.top_k;
    const std::span routes(routes_.reserve(route_count), route_count);
    for_each_row(rows.row_count, 32 * scores.column_count, [&](int row) {
        select_experts(scores[row], router, routes.subspan(row * router.top_k, router.top_k));
    });

    next_rows_.assign(scores.column_count + 1, 0);
    for (const ExpertRoute& route : routes) ++next_rows_[route.expert + 1];
    std::partial_sum(next_rows_.begin(), next_rows_.end(), next_rows_.begin());
    blocks_.clear();
    const Matrix& widest_matrix = experts.get_widest_matrix();
    for (int expert = 0; expert < scores.column_count; ++expert) {
        cpu::append_row_blocks(kernels_, blocks_,
                               {next_rows_[expert], next_rows_[expert + 1] - next_rows_[expert], expert},
                               get_input_format(widest_matrix), widest_matrix.column_count);
    }
    const std::span source_rows(source_rows_.reserve(route_count), route_count);
    for (size_t i = 0; i < route_count; ++i) {
        routes[i].sorted_row = next_rows_[routes[i].expert]++;
        source_rows[routes[i].sorted_row] = static_cast<int>(i) / router.top_k;
    }

    const Rows results = expert_outputs_.resize(static_cast<int>(route_count), out.column_count);
    run_feed_forward(rows, source_rows, blocks_, experts, results, false);
    for_each_row(rows.row_count, out.column_count * router.top_k, [&](int row) {
        const std::span<float> sum = out[row];
        for (int i = row * router.top_k; i < (row + 1) * router.top_k; ++i) {
            const std::span<const float> result = results[routes[i].sorted_row];
            const float weight = routes[i].weight;
            for (size_t column = 0; column < sum.size(); ++column) sum[column] += weight * result[column];
        }
    });
}

}  // namespace runnel
