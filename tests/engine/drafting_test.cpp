#include <numeric>

#include <gtest/gtest.h>

#include "engine/drafting/draft_planner.h"
#include "engine/drafting/ngram_index.h"

namespace runnel {
namespace {

/// Up to five rows cost one step; each additional row costs a quarter of a step.
StepCosts make_memory_bound_costs() {
    StepCosts costs;
    for (int row_count = 1; row_count <= 20; ++row_count)
        costs.record(row_count, row_count <= 5 ? 1 : 1 + (row_count - 5) / 4.0);
    return costs;
}

/// Plans for one sequence whose drafter takes `drafting_seconds` at any draft length.
int plan_draft_length(DraftLimits limits, double acceptance, const StepCosts& target_costs, double drafting_seconds) {
    return plan_drafts(1, limits, acceptance, target_costs, [=](int) { return drafting_seconds; }).length;
}

TEST(NgramIndex, PrefersLongestThenLatestMatch) {
    NgramIndex index;
    std::vector<TokenId> tokens{1, 2, 3, 9, 2, 3, 8, 2, 3};
    EXPECT_EQ(index.find_match(std::span(tokens).first(4)).length, 0);
    EXPECT_EQ(index.find_match(tokens).next_position, 6);
    tokens.insert(tokens.end(), {1, 2, 3});
    EXPECT_EQ(index.find_match(tokens).next_position, 3);
    EXPECT_EQ(index.find_match(tokens).length, 3);
}

TEST(NgramIndex, FindsNoFalseMatchesWhileGrowing) {
    NgramIndex index;
    std::vector<TokenId> tokens(5000);
    std::iota(tokens.begin(), tokens.end(), 0);
    for (size_t size = 1; size <= tokens.size(); ++size)
        ASSERT_EQ(index.find_match(std::span(tokens).first(size)).length, 0);
    tokens.insert(tokens.end(), {7, 8, 9});
    EXPECT_EQ(index.find_match(tokens).next_position, 10);
}

TEST(StepCosts, InterpolatesAndExpiresMeasurements) {
    StepCosts costs;
    costs.record(1, 10);
    costs.record(5, 30);
    EXPECT_DOUBLE_EQ(costs.estimate_seconds(2), 15);
    EXPECT_GT(costs.estimate_seconds(6), 30);
    for (int i = 0; i < 200; ++i) costs.record(5, 60);
    EXPECT_FALSE(costs.is_measured(1));
    EXPECT_NEAR(costs.estimate_seconds(5), 60, 1e-6);
}

TEST(DraftPlanner, AssignsFreeRowsToMostLikelyDraft) {
    AcceptanceRate likely(0.7);
    AcceptanceRate unlikely(0.05);
    std::vector<Draft> drafts{{std::vector(8, 0), std::vector(8, &unlikely)},
                              {std::vector(8, 0), std::vector(8, &likely)}};
    DraftSelector().select_verify_counts(std::array{&drafts[0], &drafts[1]}, make_memory_bound_costs(), 0);
    EXPECT_EQ(drafts[0].verify_count, 0);
    EXPECT_EQ(drafts[1].verify_count, 3);
}

TEST(DraftPlanner, VerifiesNothingWhenCostIsLinearInRows) {
    StepCosts costs;
    for (const int row_count : {1, 9}) costs.record(row_count, row_count);
    AcceptanceRate likely(0.9);
    std::vector<Draft> drafts{{std::vector(8, 0), std::vector(8, &likely)}};
    DraftSelector().select_verify_counts(std::array{&drafts[0]}, costs, 0);
    EXPECT_EQ(drafts[0].verify_count, 0);
}

TEST(DraftPlanner, IgnoresSlowOutlierOfNonSpeculativeStep) {
    StepCosts costs;
    costs.record(1, 30);
    costs.record(8, 2);
    EXPECT_EQ(plan_draft_length({0, 7}, 0.01, costs, 0), 0);
}

TEST(DraftPlanner, IncreasesDraftLengthWithAcceptanceRate) {
    EXPECT_EQ(plan_draft_length({0, 9}, 0.1, make_memory_bound_costs(), 0.4), 0);
    EXPECT_EQ(plan_draft_length({0, 9}, 0.7, make_memory_bound_costs(), 0.4), 4);
    EXPECT_EQ(plan_draft_length({6, 9}, 0.7, make_memory_bound_costs(), 0.4), 6);
    EXPECT_EQ(plan_draft_length({0, 9}, 0.999, make_memory_bound_costs(), 0.4), 9);
}

TEST(DraftPlanner, ComparesDraftThroughFirstMismatch) {
    const Draft draft{{1, 2, 3}};
    std::vector<bool> acceptances;
    draft.compare_with_output(std::array{1, 9, 3},
                              [&](size_t /*index*/, bool is_accepted) { acceptances.push_back(is_accepted); });
    EXPECT_EQ(acceptances, (std::vector{true, false}));
}

}  // namespace
}  // namespace runnel
