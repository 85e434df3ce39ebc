#include "ops/sampling/candidates.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

namespace runnel {
namespace {

constexpr float lowest_float = std::numeric_limits<float>::lowest();
/// No model outputs a logit this low, so any lower logit was suppressed, for example by a logit bias.
constexpr float min_real_logit = -1e8F;
/// Sorting more tokens than this is slower than another search step.
constexpr int max_sorted_tokens = 256;
/// Only many equal keys need this many steps.
constexpr int max_search_steps = 40;
/// Interpolation can converge slowly if a few tokens have most of the weight.
constexpr int max_interpolation_steps = 8;
/// The entries are compacted when at most one in this many remains.
constexpr int compaction_ratio = 16;

/// One end of the range of keys that contains a cutoff.
struct Bound {
    float key;
    int count;      ///< of the tokens below this end
    double weight;  ///< of the same tokens
};

/// Returns about the arithmetic mean of ordinary keys, and the geometric mean of extreme ones.
float compute_midpoint(double low, double high) {
    constexpr double linear_range = 64;
    return static_cast<float>(linear_range *
                              std::sinh((std::asinh(low / linear_range) + std::asinh(high / linear_range)) / 2));
}

/// Estimates the key below which the weight is `tail_limit`. The log-odds of a bell-shaped distribution's tail are
/// nearly linear in the key, so this takes half as many steps as bisection.
float interpolate_pivot(const Bound& low, const Bound& high, double tail_limit, double total) {
    const auto compute_log_odds = [total](double weight) { return std::log(weight / (total - weight)); };
    const double low_odds = compute_log_odds(low.weight);
    const double fraction = (compute_log_odds(tail_limit) - low_odds) / (compute_log_odds(high.weight) - low_odds);
    if (!(fraction > 0 && fraction < 1)) return compute_midpoint(low.key, high.key);
    constexpr double overshoot = 0.02;  // so that the farther bound is the one that moves
    return static_cast<float>(
        std::lerp(double{low.key}, double{high.key}, fraction + std::copysign(overshoot, 0.5 - fraction)));
}

}  // namespace

void Candidates::reset(std::span<const float> logits) {
    for (TokenArray<float>* buffer : {&logits_, &weights_, &keys_}) buffer->reserve_tokens(logits.size());
    for (TokenArray<int>* buffer : {&tokens_, &indices_}) buffer->reserve_tokens(logits.size());
    size_ = vocab_size_ = static_cast<int>(logits.size());
    is_compact_ = false;
    set_temperature(1);
    // Suppressed tokens are candidates only if there are no other tokens.
    for (const float min_logit : {std::nextafter(min_real_logit, 0.0F), lowest_float}) {
        range_ = kernels_->filter_logits(logits.data(), logits.data(), size_, min_logit, logits_.data());
        if (range_.count > 0) break;
    }
    if (!std::isfinite(range_.max)) throw_invalid_logits();
    if (range_.max == suppressed_logit) keep_top_token();
}

/// Returns the ascending indices of the keys in [min_key, max_key].
std::span<int> Candidates::find_keys(const float* keys, float min_key, float max_key) {
    const int count = kernels_->find_keys(keys, size_, std::max(min_key, lowest_float), max_key, indices_.data());
    return {indices_.data(), static_cast<size_t>(count)};
}

void Candidates::keep_keys_from(const float* keys, float min_key) {
    range_ = kernels_->filter_logits(logits_.data(), keys, size_, min_key, logits_.data());
    if (range_.count > size_ / compaction_ratio) return;
    const std::span<const int> kept = find_keys(logits_.data(), range_.min, range_.max);
    for (size_ = 0; const int index : kept) {
        tokens_[size_] = get_token(index);
        logits_[size_++] = logits_[index];
    }
    is_compact_ = true;
    unit_weight_logit_ = no_weights;
}

void Candidates::keep_top_token() {
    tokens_[0] = get_token(find_keys(logits_.data(), range_.max, range_.max).front());
    logits_[0] = range_.max;
    range_ = {range_.max, range_.max, 1};
    size_ = 1;
    is_compact_ = true;
    unit_weight_logit_ = no_weights;
}

/// Removes the lowest-ranked tokens while their weight stays below `tail_limit`, out of `total`. Null `weights` are all
/// 1. Summing the tail instead of the head keeps the precision of a small limit.
void Candidates::remove_tail(const Ranking& ranking, const float* weights, double tail_limit, double total) {
    const float* const keys = ranking.keys;
    const int masked_count = round_up(size_, cpu::sampling_block_size) - range_.count;
    Bound low{ranking.min_key, 0, 0};
    Bound high{ranking.max_key, range_.count, total};
    for (int step = 0; step < max_search_steps && high.count - low.count > max_sorted_tokens; ++step) {
        const bool bisects = step >= max_interpolation_steps;
        const float pivot =
            bisects ? compute_midpoint(low.key, high.key) : interpolate_pivot(low, high, tail_limit, total);
        const cpu::TailSums tail = (weights ? kernels_->sum_tail : kernels_->count_tail)(keys, weights, size_, pivot);
        const int count = tail.count - masked_count;
        if (const double weight = weights ? tail.weights : count; weight < tail_limit && count < high.count) {
            low = {pivot, count, weight};
        } else if (count > low.count) {
            high = {std::nextafter(pivot, masked_logit), count, weight};
        }
    }
    const std::span<int> undecided = find_keys(keys, low.key, high.key);
    // Ties are broken so that the remaining tokens stay contiguous in is_more_likely order.
    const auto get_tie_rank = [&](int index) { return logits_[index] > ranking.best_logit ? index + 1 : -index; };
    std::ranges::sort(undecided, [&](int a, int b) {
        return keys[a] != keys[b] ? keys[a] < keys[b] : get_tie_rank(a) < get_tie_rank(b);
    });
    for (const int index : undecided.first(undecided.size() - 1)) {
        low.weight += weights ? weights[index] : 1;
        if (low.weight >= tail_limit) break;
        logits_[index] = masked_logit;
    }
    keep_keys_from(keys, low.key);
}

/// Sets weights_ to the unnormalized probabilities, where the top token has weight 1.
cpu::WeightSums Candidates::compute_weights() {
    unit_weight_logit_ = range_.max;
    return kernels_->compute_weights(logits_.data(), size_, range_.max, temperature_, weights_.data());
}

/// Returns the total weight. Reuses an earlier filter's weights, unless the remaining ones are too small to be precise.
double Candidates::update_weights() {
    constexpr float max_reused_exponent = 4;
    if (!(unit_weight_logit_ - range_.max < max_reused_exponent * temperature_)) return compute_weights().weights;
    return kernels_->filter_weights(logits_.data(), size_, weights_.data());
}

void Candidates::apply_top_k(int count) {
    if (count == 1) return keep_top_token();
    if (count < range_.count) remove_tail(rank_by_logit(), nullptr, range_.count - count + 1, range_.count);
}

void Candidates::apply_top_p(float p) {
    const double total = update_weights();
    remove_tail(rank_by_logit(), weights_.data(), (1.0 - p) * total, total);
}

void Candidates::apply_min_p(float ratio) {
    const float min_logit = range_.max + temperature_ * std::log(std::min(ratio, 1.0F));
    if (min_logit > range_.min) keep_keys_from(logits_.data(), min_logit);
}

/// Surprisal - entropy is proportional to gap - mean gap, where a token's gap is the maximum logit minus its own.
void Candidates::apply_typical_p(float p) {
    const auto [total, weighted_gaps] = compute_weights();
    const auto mean_gap = static_cast<float>(weighted_gaps / total * temperature_);
    kernels_->compute_typical_keys(logits_.data(), size_, range_.max, mean_gap, keys_.data());
    const float min_key = -std::max(mean_gap, range_.max - range_.min - mean_gap);
    remove_tail({keys_.data(), min_key, 0, range_.max - mean_gap}, weights_.data(), (1.0 - p) * total, total);
}

void Candidates::apply_top_n_sigma(float sigmas) {
    const float scale = 1 / std::max(range_.max - range_.min, 1.0F);  // so that no square overflows
    const auto [gaps, squares] = kernels_->sum_gaps(logits_.data(), size_, range_.max, scale);
    const double deviation = std::sqrt(std::max(squares - gaps * gaps / range_.count, 0.0) / range_.count) / scale;
    const double min_logit = range_.max - sigmas * deviation;
    if (min_logit > range_.min) keep_keys_from(logits_.data(), static_cast<float>(min_logit));
}

void Candidates::apply_xtc(float threshold) {
    const double min_weight = threshold * update_weights();
    const double min_logit = unit_weight_logit_ + temperature_ * std::log(min_weight);
    if (min_logit > range_.max) return;
    const std::span<const int> likely = find_keys(logits_.data(), static_cast<float>(min_logit), range_.max);
    if (likely.size() < 2) return;
    const int kept = std::ranges::min(likely | std::views::reverse, {}, [&](int index) { return logits_[index]; });
    for (const int index : likely) {
        if (index != kept) logits_[index] = masked_logit;
    }
    keep_keys_from(logits_.data(), range_.min);
}

void Candidates::set_temperature(float temperature) {
    temperature_ = std::clamp(temperature, 1e-30F, 1e30F);  // the reciprocal must be a normal float
    unit_weight_logit_ = no_weights;
}

std::span<float> Candidates::export_logits() {
    const std::span row(keys_.data(), vocab_size_);
    if (range_.max <= min_real_logit) temperature_ = 1;  // suppressed logits stay suppressed
    float* const scaled = is_compact_ ? logits_.data() : row.data();
    kernels_->divide_logits(logits_.data(), size_, temperature_, -suppressed_logit, scaled);
    if (!is_compact_) return row;
    std::ranges::fill(row, masked_logit);
    for (int i = 0; i < size_; ++i) row[tokens_[i]] = scaled[i];
    return row;
}

TokenId Candidates::sample_token(uint64_t noise_key) {
    return kernels_->find_gumbel_max(
        {logits_.data(), is_compact_ ? tokens_.data() : nullptr, size_, range_.max, temperature_, noise_key});
}

}  // namespace runnel
