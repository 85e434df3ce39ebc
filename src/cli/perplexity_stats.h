#pragma once

#include <span>
#include <vector>

#include "base/token.h"

namespace runnel {

/// A statistic and its standard error, assuming independent tokens.
struct Estimate {
    double value = 0;
    double standard_error = 0;
};

Estimate estimate_mean(std::span<const double> values);

/// Accumulates perplexity and the divergence from a reference model. Each statistic requires at least one token.
class PerplexityStats {
public:
    /// `reference_logprobs` is empty if there is no reference.
    void add_token(std::span<const float> logits, TokenId target, std::span<const float> reference_logprobs);

    int64_t get_token_count() const { return std::ssize(losses_); }
    Estimate compute_perplexity() const;
    Estimate compute_mean_kl() const { return estimate_mean(kl_divergences_); }
    Estimate compute_kl_quantile(double fraction) const;
    Estimate compute_top1_agreement() const { return estimate_mean(top1_matches_); }

private:
    // Each vector has one element per token.
    std::vector<double> losses_;  ///< negative log-likelihood of the target token
    std::vector<double> kl_divergences_;
    std::vector<double> top1_matches_;  ///< 1 if the top token matches the reference's, else 0
};

}  // namespace runnel
