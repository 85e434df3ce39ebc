#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#include "base/token.h"
#include "engine/drafting/step_costs.h"

namespace runnel {

/// An exponential moving average of draft token acceptance. `prior` counts as `weight` observations.
class AcceptanceRate {
public:
    explicit AcceptanceRate(double prior = 0.5, double weight = 3)
        : trial_count_(weight), accepted_count_(prior * weight) {}

    void record(bool is_accepted) {
        constexpr double decay = 0.96;
        accepted_count_ = accepted_count_ * decay + (is_accepted ? 1 : 0);
        trial_count_ = trial_count_ * decay + 1;
    }

    double get_value() const { return accepted_count_ / trial_count_; }

private:
    double trial_count_;
    double accepted_count_;
};

/// Acceptance rates by the drafter's confidence, from 0 to 1.
using ConfidenceBuckets = std::array<AcceptanceRate, 8>;

inline AcceptanceRate& select_bucket(ConfidenceBuckets& buckets, double confidence) {
    return buckets[std::min(static_cast<size_t>(confidence * buckets.size()), buckets.size() - 1)];
}

/// Draft tokens for one sequence. rates[i] estimates P(tokens[i] is accepted | all earlier tokens are accepted).
struct Draft {
    std::vector<TokenId> tokens;
    std::vector<AcceptanceRate*> rates;
    int verify_count = 0;  ///< how many leading tokens the target verifies

    int size() const { return static_cast<int>(tokens.size()); }
    void append_token(TokenId token, AcceptanceRate& rate);
    void clear();

    /// Returns the expected number of accepted tokens if all are verified.
    double estimate_accepted_tokens() const;
    /// Returns the best tokens per second over all draft lengths, if `sequence_count` sequences use the same length.
    double estimate_throughput(int sequence_count, const StepCosts& costs) const;

    /// Calls visit(index, is_accepted) for each draft token that `output` covers, through the first mismatch. The token
    /// after the last verified one is included, so that drafts that are never verified are still measured.
    template <typename Visit>
    void compare_with_output(std::span<const TokenId> output, const Visit& visit) const {
        for (size_t i = 0; i < tokens.size() && i < output.size(); ++i) {
            visit(i, tokens[i] == output[i]);
            if (tokens[i] != output[i]) return;
        }
    }
};

/// Distributes the rows of a forward pass among drafts. Keeps only scratch between calls.
class DraftSelector {
public:
    /// Sets each draft's verify_count to maximize the step's tokens per second. `drafts` has one entry, possibly empty,
    /// per sequence; `draft_seconds` is the time that proposing them took.
    void select_verify_counts(std::span<Draft* const> drafts, const StepCosts& costs, double draft_seconds);

private:
    struct Candidate {
        double survival;  ///< the probability that this token and all before it are accepted
        Draft* draft;
    };

    std::vector<Candidate> candidates_;
};

/// The allowed lengths of a non-empty draft.
struct DraftLimits {
    int min_length = 0;
    int max_length = 0;
};

struct DraftPlan {
    int length = 0;         ///< 0 if drafting gives no speedup
    double throughput = 0;  ///< tokens per second per sequence
};

/// Returns the draft length with the highest throughput. `draft_seconds` maps a draft length to its cost.
DraftPlan plan_drafts(int sequence_count, DraftLimits limits, double acceptance, const StepCosts& target_costs,
                      const std::function<double(int)>& draft_seconds);

}  // namespace runnel
