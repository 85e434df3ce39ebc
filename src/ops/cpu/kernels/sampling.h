#pragma once

#include <numbers>

#include "ops/cpu/kernels/elementwise.h"
#include "ops/cpu/sampling_kernels.h"
#include "ops/sampling/gumbel_noise.h"

namespace runnel::cpu {

/// Implements SamplingKernels.
template <typename Isa>
class RowPasses {
public:
    static constexpr SamplingKernels make_table() {
        return {copy_logits,     divide_logits,  filter_logits,   find_keys,      find_max_logit,
                sum_exp,         sum_gaps,       compute_weights, filter_weights, compute_typical_keys,
                sum_tail<false>, sum_tail<true>, find_gumbel_max};
    }

private:
    using Float = typename Isa::Float;
    using Int = typename Isa::Int;
    using Word = typename Isa::Word;

    static constexpr int lane_count = Isa::lane_count;
    static constexpr float infinity = __builtin_inff();
    static constexpr uint32_t lane_indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

    /// Reads a row as whole blocks.
    class BlockReader {
    public:
        BlockReader(const float* row, int count) : row_(row), tail_start_(count - count % sampling_block_size) {
            for (int i = 0; i < sampling_block_size; ++i)
                tail_[i] = tail_start_ + i < count ? row[tail_start_ + i] : -infinity;
        }

        const float* get_block(int first) const { return first < tail_start_ ? row_ + first : tail_; }

    private:
        const float* row_;
        int tail_start_;
        float tail_[sampling_block_size];
    };

    /// A sum that moves to double precision before float rounding errors accumulate.
    struct LongSum {
        Float partial{};
        double total = 0;

        RUNNEL_INLINE void add_block(Float block_sum, int first) {
            partial += block_sum;
            if (first % (16 * sampling_block_size) != 0) return;
            total = get_total();
            partial = Float{};
        }

        RUNNEL_INLINE double get_total() const { return total + reduce_sum<Isa>(partial); }
    };

    static RUNNEL_INLINE int sum_lanes(Int vector) {
        const auto folded = reduce_to_four_lanes<int32_t>(vector, [](auto a, auto b) { return a + b; });
        return folded[0] + folded[1] + folded[2] + folded[3];
    }

    /// Returns one bit for each token of a block. matches(i) compares the vector at offset i.
    static RUNNEL_INLINE uint32_t find_matches(const auto& matches) {
        if constexpr (requires { Isa::get_sign_bits(Int{}); }) {
            uint32_t mask = 0;
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count) mask |= Isa::get_sign_bits(matches(i)) << i;
            return mask;
        } else {
            const Word lane_bits = (Word{} + 1) << load<Word>(lane_indices);
            Word bits{};
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count)
                bits |= bit_cast_to<Word>(matches(i)) & lane_bits << i;
            const auto folded = reduce_to_four_lanes<uint32_t>(bits, [](auto a, auto b) { return a | b; });
            const auto halves = bit_cast_to<VectorOf<uint64_t, 2>::Type>(folded);
            const uint64_t pair = halves[0] | halves[1];
            return static_cast<uint32_t>(pair | pair >> 32);
        }
    }

    /// Sets `out` to function(vector) for each vector of `logits`.
    static RUNNEL_INLINE void transform_logits(const float* logits, int count, float* out, const auto& function) {
        const BlockReader reader(logits, count);
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count)
                store(out + first + i, function(load<Float>(block + i)));
        }
    }

    static void copy_logits(const float* logits, int count, float* out) {
        transform_logits(logits, count, out, [](Float vector) { return vector; });
    }

    static void divide_logits(const float* logits, int count, float divisor, float limit, float* out) {
        transform_logits(logits, count, out, [=](Float vector) {
            const Float quotient = select_max(vector / divisor, splat<Isa>(-limit));
            return vector > -infinity ? -select_max(-quotient, splat<Isa>(-limit)) : vector;
        });
    }

    static void compute_typical_keys(const float* logits, int count, float max_logit, float mean_gap, float* keys) {
        transform_logits(logits, count, keys, [=](Float vector) {
            return bit_cast_to<Float>(bit_cast_to<Word>(max_logit - vector - mean_gap) | 0x80000000U);
        });
    }

    static LogitRange filter_logits(const float* logits, const float* keys, int count, float min_key, float* out) {
        const BlockReader logit_reader(logits, count);
        const BlockReader key_reader(keys, count);
        Float negated_min = splat<Isa>(-infinity);
        Float max = splat<Isa>(-infinity);
        Int kept_counts{};
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const logit_block = logit_reader.get_block(first);
            const float* const key_block = key_reader.get_block(first);
            Float block_negated_min = splat<Isa>(-infinity);
            Float block_max = splat<Isa>(-infinity);
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count) {
                const Float kept =
                    load<Float>(key_block + i) >= min_key ? load<Float>(logit_block + i) : splat<Isa>(-infinity);
                store(out + first + i, kept);
                kept_counts -= kept > -infinity;
                // A removed logit gives NaN, which select_max ignores in its first argument.
                block_negated_min = select_max(Isa::fma(kept, Float{}, -kept), block_negated_min);
                block_max = select_max(kept, block_max);
            }
            negated_min = select_max(block_negated_min, negated_min);
            max = select_max(block_max, max);
        }
        return {-reduce_max<Isa>(negated_min), reduce_max<Isa>(max), sum_lanes(kept_counts)};
    }

    static int find_keys(const float* keys, int count, float min_key, float max_key, int32_t* indices) {
        const BlockReader reader(keys, count);
        int found_count = 0;
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
            const auto is_in_range = [&](int i) {
                const auto vector = load<Float>(block + i);
                return (vector >= min_key) & (vector <= max_key);
            };
            for (uint32_t mask = find_matches(is_in_range); mask != 0; mask &= mask - 1)
                indices[found_count++] = first + __builtin_ctz(mask);
        }
        return found_count;
    }

    static float find_max_logit(const float* logits, int count) {
        const BlockReader reader(logits, count);
        Float max = splat<Isa>(-infinity);
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
            Float block_max = splat<Isa>(-infinity);
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count)
                block_max = select_max(load<Float>(block + i), block_max);
            max = select_max(block_max, max);
        }
        return reduce_max<Isa>(max);
    }

    /// Returns exp(x) for x <= 0, to about 1 ulp, as 2^n times a Taylor series in r = x - n * ln 2. Unlike compute_exp,
    /// it does not depend on Isa::fma. Inputs below -60 give exp(-60), which does not change a sum of at least 1.
    static RUNNEL_INLINE Float compute_unfused_exp(Float x) {
        constexpr float rounding_bias = rounding_shift + 127;  // leaves n plus the exponent bias in the low bits
        constexpr float ln2_high = 0x1.62ep-1F;                // has so few bits that n * ln2_high is exact
        constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
        x = select_max(splat<Isa>(-60), x);
        const Float rounded = x * std::numbers::log2e_v<float> + rounding_bias;
        const Float n = rounded - rounding_bias;
        const Float r = x - n * ln2_high - n * ln2_low;
        const Float r2 = r * r;
        const Float high = (1.0F / 24 + r * (1.0F / 120)) + r2 * (1.0F / 720 + r * (1.0F / 5040));
        const Float series = 1 + (r + r2 * ((0.5F + r * (1.0F / 6)) + r2 * high));
        return series * bit_cast_to<Float>(bit_cast_to<Word>(rounded) << 23);
    }

    /// Four sums in double precision, of the tokens with each index modulo 4, whatever the lane count.
    struct QuadSum {
        using Doubles = typename VectorOf<double, lane_count == 4 ? 2 : 4>::Type;
        static constexpr int width = sizeof(Doubles) / sizeof(double);
        Doubles sums[4 / width]{};

        RUNNEL_INLINE void add_vector(Float vector) {
            const auto wide = __builtin_convertvector(vector, typename VectorOf<double, lane_count>::Type);
#pragma GCC unroll 4
            for (int i = 0; i < lane_count / width; ++i)
                sums[i % (4 / width)] += load<Doubles>(reinterpret_cast<const char*>(&wide) + i * sizeof(Doubles));
        }

        RUNNEL_INLINE double get_lane(int lane) const { return sums[lane / width][lane % width]; }
        RUNNEL_INLINE double get_total() const { return (get_lane(0) + get_lane(2)) + (get_lane(1) + get_lane(3)); }
    };

    static double sum_exp(const float* logits, int count, float max_logit) {
        const BlockReader reader(logits, count);
        QuadSum sum;
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count)
                sum.add_vector(compute_unfused_exp(load<Float>(block + i) - max_logit));
        }
        return sum.get_total();
    }

    static GapSums sum_gaps(const float* logits, int count, float max_logit, float scale) {
        const BlockReader reader(logits, count);
        LongSum gaps;
        LongSum squares;
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
            Float block_gaps{};
            Float block_squares{};
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count) {
                const auto vector = load<Float>(block + i);
                const Float gap = vector > -infinity ? (max_logit - vector) * scale : Float{};
                block_gaps += gap;
                block_squares = Isa::fma(gap, gap, block_squares);
            }
            gaps.add_block(block_gaps, first);
            squares.add_block(block_squares, first);
        }
        return {gaps.get_total(), squares.get_total()};
    }

    static WeightSums compute_weights(const float* logits, int count, float max_logit, float temperature,
                                      float* weights) {
        const BlockReader reader(logits, count);
        const float scale = 1 / temperature;
        LongSum weight_sum;
        LongSum exponent_sum;
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
            Float block_weights{};
            Float block_exponents{};
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count) {
                // The lower bound has weight 0, and keeps weight * exponent from being NaN.
                const Float exponent = select_max((load<Float>(block + i) - max_logit) * scale, splat<Isa>(-87));
                const Float weight = compute_exp<Isa>(exponent);
                store(weights + first + i, weight);
                block_weights += weight;
                block_exponents = Isa::fma(weight, exponent, block_exponents);
            }
            weight_sum.add_block(block_weights, first);
            exponent_sum.add_block(block_exponents, first);
        }
        return {weight_sum.get_total(), -exponent_sum.get_total()};
    }

    static double filter_weights(const float* logits, int count, float* weights) {
        const BlockReader reader(logits, count);
        LongSum sum;
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
            Float block_sum{};
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count) {
                const Float weight = load<Float>(block + i) > -infinity ? load<Float>(weights + first + i) : Float{};
                store(weights + first + i, weight);
                block_sum += weight;
            }
            sum.add_block(block_sum, first);
        }
        return sum.get_total();
    }

    template <bool HasWeights>
    static TailSums sum_tail(const float* keys, const float* weights, int count, float pivot) {
        const BlockReader reader(keys, count);
        Int counts{};
        LongSum weight_sum;
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
            Float block_weights{};
#pragma GCC unroll 8
            for (int i = 0; i < sampling_block_size; i += lane_count) {
                const Int is_below = load<Float>(block + i) < pivot;
                counts -= is_below;
                if constexpr (HasWeights)
                    block_weights += bit_cast_to<Float>(is_below & load<Int>(weights + first + i));
            }
            if constexpr (HasWeights) weight_sum.add_block(block_weights, first);
        }
        return {sum_lanes(counts), weight_sum.get_total()};
    }

    /// Returns an upper bound of gumbel::compute_noise, which is less than -log(u). A float's bits, read as a
    /// fixed-point number, are a lower bound of its base-2 logarithm plus 127.
    static RUNNEL_INLINE Float bound_noise(Word bits) {
        constexpr float ln2 = std::numbers::ln2_v<float>;
        constexpr float rounding_margin = 1e-3F;
        const Float scaled_u = to_float<Isa>(bit_cast_to<Int>(bits >> 1));  // at most u * 2^31
        return Isa::fma(to_float<Isa>(bit_cast_to<Int>(scaled_u)), splat<Isa>(-ln2 * 0x1p-23F),
                        splat<Isa>((127 + 31) * ln2 + rounding_margin));
    }

    /// Computes the exact score only of the few tokens whose upper bound reaches the best score so far.
    static int32_t find_gumbel_max(const GumbelArgs& args) {
        const auto [logits, tokens, count, max_logit, temperature, key] = args;
        const BlockReader reader(logits, count);
        const Float scale = splat<Isa>(1 / temperature);
        float best_score = gumbel::min_noise;  // the top token scores higher
        int32_t best_token = 0;
        for (int first = 0; first < count; first += sampling_block_size) {
            const float* const block = reader.get_block(first);
            const auto may_be_best = [&](int i) {
                const Word ids = tokens ? load<Word>(tokens + first + i)
                                        : load<Word>(lane_indices) + static_cast<uint32_t>(first + i);
                return Isa::fma(load<Float>(block + i) - max_logit, scale, bound_noise(gumbel::hash_token(key, ids))) >
                       best_score;
            };
            for (uint32_t mask = find_matches(may_be_best); mask != 0; mask &= mask - 1) {
                const int i = __builtin_ctz(mask);
                const int32_t token = tokens ? tokens[first + i] : first + i;
                const float score = gumbel::compute_score(block[i], max_logit, temperature, key, token);
                if (score <= best_score) continue;
                best_score = score;
                best_token = token;
            }
        }
        return best_token;
    }
};

}  // namespace runnel::cpu
