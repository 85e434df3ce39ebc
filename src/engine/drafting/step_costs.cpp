#include "engine/drafting/step_costs.h"

#include <algorithm>

namespace runnel {

void StepCosts::record(int row_count, double seconds) {
    constexpr int lifetime_steps = 128;
    ++step_count_;
    auto it = std::ranges::lower_bound(measurements_, row_count, {}, &Measurement::row_count);
    if (!is_measured(row_count)) it = measurements_.insert(it, {row_count, seconds, step_count_});
    // Noise only slows a step down, so a faster measurement gets a higher weight.
    const double change = std::min(seconds, 1.5 * it->seconds) - it->seconds;
    *it = {row_count, it->seconds + change * (change < 0 ? 0.5 : 0.2), step_count_};
    // Fewer rows cannot cost more. Otherwise one slow non-speculative step would make every draft look profitable.
    for (auto smaller = measurements_.begin(); smaller != it; ++smaller)
        smaller->seconds = std::min(smaller->seconds, it->seconds);
    std::erase_if(measurements_, [this](const Measurement& old) { return step_count_ - old.step > lifetime_steps; });
}

bool StepCosts::is_measured(int row_count) const {
    return std::ranges::binary_search(measurements_, row_count, {}, &Measurement::row_count);
}

double StepCosts::estimate_seconds(int row_count) const {
    const auto get_relative_cost = [](int count) { return 0.9 + 0.1 * count; };
    if (measurements_.empty()) return get_relative_cost(row_count);
    const auto above = std::ranges::lower_bound(measurements_, row_count, {}, &Measurement::row_count);
    if (above == measurements_.begin() || above == measurements_.end()) {
        const Measurement& nearest = above == measurements_.end() ? measurements_.back() : *above;
        return nearest.seconds * get_relative_cost(row_count) / get_relative_cost(nearest.row_count);
    }
    const auto below = std::prev(above);
    const double fraction = static_cast<double>(row_count - below->row_count) / (above->row_count - below->row_count);
    return below->seconds + fraction * (above->seconds - below->seconds);
}

}  // namespace runnel
