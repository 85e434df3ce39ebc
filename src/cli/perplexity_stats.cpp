#include "cli/perplexity_stats.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/sampling/logprobs.h"

namespace runnel {

Estimate estimate_mean(std::span<const double> values) {
    const auto count = static_cast<double>(values.size());
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    double sum_squares = 0;
    for (const double value : values) sum_squares += (value - mean) * (value - mean);
    return {mean, std::sqrt(sum_squares / std::max(count - 1, 1.0) / count)};
}

void PerplexityStats::add_token(std::span<const float> logits, TokenId target,
                                std::span<const float> reference_logprobs) {
    const double normalizer = log_sum_exp(logits);
    losses_.push_back(normalizer - logits[target]);
    if (reference_logprobs.empty()) return;
    constexpr float min_logprob = -16;  // as in llama-perplexity, whose files clamp lower values
    double divergence = 0;
    for (size_t i = 0; i < logits.size(); ++i) {
        if (reference_logprobs[i] > min_logprob)
            divergence += std::exp(reference_logprobs[i]) * (reference_logprobs[i] - (logits[i] - normalizer));
    }
    kl_divergences_.push_back(divergence);
    const auto find_argmax = [](std::span<const float> x) { return std::ranges::max_element(x) - x.begin(); };
    top1_matches_.push_back(find_argmax(logits) == find_argmax(reference_logprobs) ? 1 : 0);
}

Estimate PerplexityStats::compute_perplexity() const {
    const Estimate loss = estimate_mean(losses_);
    return {std::exp(loss.value), std::exp(loss.value) * loss.standard_error};
}

/// The fraction of tokens below the true quantile is binomial. The standard error is half the distance between the
/// quantiles at `fraction` plus and minus one standard deviation.
Estimate PerplexityStats::compute_kl_quantile(double fraction) const {
    std::vector<double> sorted = kl_divergences_;
    std::ranges::sort(sorted);
    const auto get_quantile = [&](double p) {
        const double rank = std::clamp(p, 0.0, 1.0) * static_cast<double>(sorted.size() - 1);
        const auto lower = static_cast<size_t>(rank);
        return std::lerp(sorted[lower], sorted[std::min(lower + 1, sorted.size() - 1)], rank - std::floor(rank));
    };
    const double deviation = std::sqrt(fraction * (1 - fraction) / static_cast<double>(sorted.size()));
    return {get_quantile(fraction), (get_quantile(fraction + deviation) - get_quantile(fraction - deviation)) / 2};
}

}  // namespace runnel
