#pragma once

#include <cstdint>

namespace runnel::cpu {

/// The sampling kernels process a row in blocks of this many tokens, and treat the logits after its end as minus
/// infinity. Every array other than `logits` and `keys` must be padded to whole blocks.
constexpr int sampling_block_size = 32;

/// Describes the logits that are not minus infinity.
struct LogitRange {
    float min;
    float max;
    int count;
};

/// A token's gap is max_logit - logit.
struct GapSums {
    double gaps;
    double squares;
};

/// A token's weight is exp(-gap / temperature).
struct WeightSums {
    double weights;
    double weighted_gaps;  ///< the sum of weight * gap / temperature
};

struct TailSums {
    int count;  ///< includes the padding
    double weights;
};

struct GumbelArgs {
    const float* logits;
    const int32_t* tokens;  ///< ascending; null if each token equals its index
    int count;
    float max_logit;
    float temperature;
    uint64_t noise_key;
};

/// Passes over one row of logits. `out` may equal `logits`.
struct SamplingKernels {
    void (*copy_logits)(const float* logits, int count, float* out);
    /// Clamps each quotient to [-limit, limit], except that minus infinity stays.
    void (*divide_logits)(const float* logits, int count, float divisor, float limit, float* out);
    /// Sets out[i] to logits[i] if keys[i] >= min_key, and otherwise to minus infinity.
    LogitRange (*filter_logits)(const float* logits, const float* keys, int count, float min_key, float* out);
    /// Writes the ascending indices of the keys in [min_key, max_key] and returns their number. `min_key` is finite.
    int (*find_keys)(const float* keys, int count, float min_key, float max_key, int32_t* indices);
    /// Ignores NaN.
    float (*find_max_logit)(const float* logits, int count);
    /// Returns the sum of exp(logit - max_logit), with the same bits on every instruction set. NaN propagates.
    double (*sum_exp)(const float* logits, int count, float max_logit);
    /// Sums gap * scale and its square.
    GapSums (*sum_gaps)(const float* logits, int count, float max_logit, float scale);
    WeightSums (*compute_weights)(const float* logits, int count, float max_logit, float temperature, float* weights);
    /// Sets the weights of the logits that are minus infinity to 0, and returns the sum of the others.
    double (*filter_weights)(const float* logits, int count, float* weights);
    /// Sets each token's key to -|gap - mean_gap|.
    void (*compute_typical_keys)(const float* logits, int count, float max_logit, float mean_gap, float* keys);
    /// Both sum over the keys that are less than `pivot`. count_tail does not read `weights`.
    TailSums (*count_tail)(const float* keys, const float* weights, int count, float pivot);
    TailSums (*sum_tail)(const float* keys, const float* weights, int count, float pivot);
    /// Returns the first token with the highest gumbel::compute_score().
    int32_t (*find_gumbel_max)(const GumbelArgs&);
};

}  // namespace runnel::cpu
