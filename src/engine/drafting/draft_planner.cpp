#include "engine/drafting/draft_planner.h"

#include <algorithm>

namespace runnel {
namespace {

/// Estimates are imprecise, so drafting must beat a non-speculative step by this factor.
constexpr double min_speedup = 1.05;

}  // namespace

void Draft::append_token(TokenId token, AcceptanceRate& rate) {
    tokens.push_back(token);
    rates.push_back(&rate);
}

void Draft::clear() {
    tokens.clear();
    rates.clear();
    verify_count = 0;
}

double Draft::estimate_accepted_tokens() const {
    double accepted = 0;
    double survival = 1;
    for (const AcceptanceRate* rate : rates) accepted += survival *= rate->get_value();
    return accepted;
}

double Draft::estimate_throughput(int sequence_count, const StepCosts& costs) const {
    double best = 1 / costs.estimate_seconds(sequence_count);
    double expected = 1;
    double survival = 1;
    for (int length = 1; length <= size(); ++length) {
        expected += survival *= rates[length - 1]->get_value();
        best = std::max(best, expected / costs.estimate_seconds(sequence_count * (length + 1)));
    }
    return best;
}

void DraftSelector::select_verify_counts(std::span<Draft* const> drafts, const StepCosts& costs, double draft_seconds) {
    candidates_.clear();
    for (Draft* const draft : drafts) {
        draft->verify_count = 0;
        double survival = 1;
        for (const AcceptanceRate* rate : draft->rates) candidates_.push_back({survival *= rate->get_value(), draft});
    }
    std::ranges::sort(candidates_, std::greater(), &Candidate::survival);

    const int base_rows = static_cast<int>(drafts.size());
    double tokens = base_rows;
    double best_throughput = min_speedup * tokens / (costs.estimate_seconds(base_rows) + draft_seconds);
    int best_count = 0;
    for (int count = 1; count <= std::ssize(candidates_); ++count) {
        tokens += candidates_[count - 1].survival;
        const double throughput = tokens / (costs.estimate_seconds(base_rows + count) + draft_seconds);
        if (throughput > best_throughput) {
            best_throughput = throughput;
            best_count = count;
        }
    }
    for (int i = 0; i < best_count; ++i) ++candidates_[i].draft->verify_count;
}

DraftPlan plan_drafts(int sequence_count, DraftLimits limits, double acceptance, const StepCosts& target_costs,
                      const std::function<double(int)>& draft_seconds) {
    const DraftPlan non_speculative{0, 1 / target_costs.estimate_seconds(sequence_count)};
    DraftPlan best = non_speculative;
    double tokens = 1;
    double survival = 1;
    for (int length = 1; length <= limits.max_length; ++length) {
        tokens += survival *= acceptance;
        const double throughput =
            tokens / (target_costs.estimate_seconds(sequence_count * (length + 1)) + draft_seconds(length));
        if (length >= limits.min_length && throughput > best.throughput) best = {length, throughput};
    }
    return best.throughput > min_speedup * non_speculative.throughput ? best : non_speculative;
}

}  // namespace runnel
