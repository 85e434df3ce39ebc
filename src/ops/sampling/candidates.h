#pragma once

#include <span>

#include "ops/sampling/logprobs.h"
#include "ops/sampling/token_array.h"

namespace runnel {

/// The tokens that can still be sampled. Each filter finds a cutoff without sorting the row, renormalizes over the
/// remaining tokens and keeps at least one. Of equal logits, the lower token counts as more likely.
class Candidates {
public:
    explicit Candidates(const cpu::SamplingKernels& kernels = get_sampling_kernels()) : kernels_(&kernels) {}

    /// Copies `logits` and sets the temperature to 1. Throws Error if the maximum logit is not finite.
    void reset(std::span<const float> logits);

    void apply_top_k(int count);
    /// Keeps the fewest most likely tokens whose total probability exceeds `p`.
    void apply_top_p(float p);
    /// Keeps the tokens that are at least `ratio` times as likely as the top token.
    void apply_min_p(float ratio);
    /// Keeps the fewest tokens whose total probability exceeds `p`, in order of |surprisal - entropy|.
    void apply_typical_p(float p);
    /// Keeps the tokens whose logit is within `sigmas` standard deviations of the maximum.
    void apply_top_n_sigma(float sigmas);
    /// Removes all tokens with a probability of at least `threshold`, except the least likely of them.
    void apply_xtc(float threshold);
    /// `temperature` must be positive.
    void set_temperature(float temperature);

    /// Returns the whole row, divided by the temperature and with the removed tokens masked. The next call must be
    /// reset, which may take the result.
    std::span<float> export_logits();

    /// Returns the token with the highest gumbel::compute_score().
    TokenId sample_token(uint64_t noise_key);

private:
    /// Orders the remaining tokens by keys in [min_key, max_key]. The key of a removed token is minus infinity.
    struct Ranking {
        const float* keys;
        float min_key;
        float max_key;
        float best_logit;  ///< the logit that would have the highest key
    };

    Ranking rank_by_logit() { return {logits_.data(), range_.min, range_.max, range_.max}; }
    TokenId get_token(int index) { return is_compact_ ? tokens_[index] : index; }
    std::span<int> find_keys(const float* keys, float min_key, float max_key);
    void keep_keys_from(const float* keys, float min_key);
    void keep_top_token();
    void remove_tail(const Ranking& ranking, const float* weights, double tail_limit, double total);
    cpu::WeightSums compute_weights();
    double update_weights();

    static constexpr float no_weights = -masked_logit;

    const cpu::SamplingKernels* kernels_;
    int vocab_size_ = 0;
    int size_ = 0;             ///< the entries of logits_ in use, including the masked ones
    bool is_compact_ = false;  ///< if false, an entry's index is its token
    cpu::LogitRange range_{};  ///< of the remaining tokens
    float temperature_ = 1;    ///< not yet applied to logits_
    TokenArray<float> logits_;
    TokenArray<TokenId> tokens_;  ///< ascending; used if is_compact_
    TokenArray<float> weights_;
    float unit_weight_logit_ = no_weights;  ///< the logit that has weight 1 in weights_

    // Scratch for one filter.
    TokenArray<float> keys_;
    TokenArray<int> indices_;
};

}  // namespace runnel
