#include "ops/sampling/candidates.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <ranges>
#include <set>

#include <gmock/gmock.h>

#include "base/error.h"
#include "ops/sampling/gumbel_noise.h"

namespace runnel {
namespace {

double compute_reference_noise(uint32_t bits) {
    return -std::log(-std::log1p(-(bits + 0.5) / 0x1p32));
}

/// A reference implementation of the filters, on a fully sorted list of the unsuppressed tokens.
class ReferenceCandidates {
public:
    explicit ReferenceCandidates(std::span<const float> row) : row_(row) {
        for (TokenId token = 0; token < std::ssize(row); ++token) {
            if (row[token] > suppressed_logit) tokens_.push_back(token);
        }
        std::ranges::stable_sort(tokens_, [&](TokenId a, TokenId b) { return row[a] > row[b]; });
    }

    void apply_top_k(size_t count) { tokens_.resize(std::min(count, tokens_.size())); }

    void apply_top_p(float p) { apply_top_k(find_quantile_index(p, compute_probabilities()) + 1); }

    void apply_min_p(float ratio) { remove_below(row_[tokens_[0]] + temperature_ * std::log(ratio)); }

    void apply_typical_p(float p) {
        const std::vector<double> probabilities = compute_probabilities();
        double entropy = 0;
        for (const double probability : probabilities)
            entropy -= probability > 0 ? probability * std::log(probability) : 0;
        // Among equal logits, the tokens whose sorted position is nearer to the entropy come first.
        std::vector<std::tuple<double, int, int>> by_distance;
        for (int index = 0; index < std::ssize(probabilities); ++index) {
            const double excess = -std::log(probabilities[index]) - entropy;
            by_distance.emplace_back(std::abs(excess), excess < -1e-12 ? -index : index, index);
        }
        std::ranges::sort(by_distance);
        int first = std::get<2>(by_distance[0]);
        int last = first;
        double sum = 0;
        for (const auto& [distance, tie, index] : by_distance) {
            first = std::min(first, index);
            last = std::max(last, index);
            sum += probabilities[index];
            if (sum > p) break;
        }
        tokens_ = {tokens_.begin() + first, tokens_.begin() + last + 1};
    }

    void apply_top_n_sigma(float sigmas) {
        const auto count = static_cast<double>(tokens_.size());
        double sum = 0;
        for (const TokenId token : tokens_) sum += row_[token];
        double squares = 0;
        for (const TokenId token : tokens_) squares += std::pow(row_[token] - sum / count, 2);
        remove_below(static_cast<float>(row_[tokens_[0]] - sigmas * std::sqrt(squares / count)));
    }

    void apply_xtc(float threshold) {
        const auto count_above_threshold = std::ranges::count_if(
            compute_probabilities(), [&](double probability) { return probability >= threshold; });
        if (count_above_threshold > 1) tokens_.erase(tokens_.begin(), tokens_.begin() + count_above_threshold - 1);
    }

    void set_temperature(float temperature) { temperature_ = temperature; }

    TokenId sample_token(uint64_t noise_key) const {
        return std::ranges::max(tokens_, {}, [&](TokenId token) {
            const double noise = compute_reference_noise(gumbel::hash_token<uint32_t>(noise_key, token));
            return (double{row_[token]} - row_[tokens_[0]]) / temperature_ + noise;
        });
    }

    std::vector<TokenId> get_sorted_token_ids() const {
        std::vector<TokenId> tokens = tokens_;
        std::ranges::sort(tokens);
        return tokens;
    }

private:
    std::vector<double> compute_probabilities() const {
        std::vector<double> weights;
        weights.reserve(tokens_.size());
        for (const TokenId token : tokens_) {
            weights.push_back(std::exp((double{row_[token]} - row_[tokens_[0]]) / temperature_));
        }
        const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
        for (double& weight : weights) weight /= total;
        return weights;
    }

    static size_t find_quantile_index(double p, std::vector<double> probabilities) {
        std::partial_sum(probabilities.begin(), probabilities.end(), probabilities.begin());
        return std::upper_bound(probabilities.begin(), probabilities.end() - 1, p) - probabilities.begin();
    }

    void remove_below(float floor) {
        std::erase_if(tokens_, [&](TokenId token) { return row_[token] < floor; });
    }

    std::span<const float> row_;
    std::vector<TokenId> tokens_;
    float temperature_ = 1;
};

enum class LogitDistribution : uint8_t { Flat, Peaked, Tied, Narrow, Biased, FarFromZero, Count };

std::vector<float> make_random_row(LogitDistribution distribution, size_t size, std::mt19937& random) {
    std::normal_distribution<float> normal;
    std::vector<float> row(size);
    for (float& logit : row) {
        logit = normal(random);
        if (distribution == LogitDistribution::Peaked) logit = random() % 200 == 0 ? 20 + 3 * logit : 4 * logit;
        if (distribution == LogitDistribution::Tied) logit = std::round(2 * logit) / 2;
        if (distribution == LogitDistribution::Narrow) logit = random() % 50 == 0 ? logit - 100 : logit / 500;
        if (distribution == LogitDistribution::Biased) logit -= static_cast<float>(random() % 4 * 35);
        if (distribution == LogitDistribution::FarFromZero) logit += 30'000;
        if (random() % 20 == 0) logit = random() % 2 == 0 ? suppressed_logit : masked_logit;
    }
    return row;
}

/// Applies a random subset of the filters in random order. The calls depend only on `seed` and `vocab_size`.
template <class CandidatesType>
void apply_random_filters(CandidatesType& candidates, size_t vocab_size, unsigned seed) {
    std::mt19937 random(seed);
    std::array filters{0, 1, 2, 3, 4, 5, 6};
    std::ranges::shuffle(filters, random);
    for (const int filter : std::span(filters).first(random() % (filters.size() + 1))) {
        const float x = std::uniform_real_distribution<float>(0.01F, 0.99F)(random);
        if (filter == 0) candidates.apply_top_k(1 + static_cast<int>(x * x * 1.2 * static_cast<double>(vocab_size)));
        if (filter == 1) candidates.apply_top_p(1 - x * x);
        if (filter == 2) candidates.apply_min_p(std::pow(x, 8.0F));
        if (filter == 3) candidates.apply_typical_p(1 - x * x);
        if (filter == 4) candidates.apply_top_n_sigma(8 * x);
        if (filter == 5) candidates.apply_xtc(std::pow(x, 8.0F) / 4);
        if (filter == 6) candidates.set_temperature(std::pow(1000.0F, x) / 50);
    }
}

std::vector<TokenId> get_remaining_tokens(Candidates& candidates) {
    std::vector<TokenId> tokens;
    const std::span<const float> row = candidates.export_logits();
    for (TokenId token = 0; token < std::ssize(row); ++token) {
        if (row[token] > suppressed_logit) tokens.push_back(token);
    }
    return tokens;
}

/// Runs on each instruction set.
class CandidatesTest : public testing::TestWithParam<const cpu::Kernels*> {
protected:
    void expect_matches_reference(size_t vocab_size, unsigned trial_count) {
        for (unsigned trial = 0; trial < trial_count; ++trial) {
            SCOPED_TRACE(testing::Message() << "trial " << trial << " with " << vocab_size << " tokens");
            std::mt19937 random(trial);
            const auto distribution =
                static_cast<LogitDistribution>(trial % static_cast<unsigned>(LogitDistribution::Count));
            const std::vector<float> row = make_random_row(distribution, vocab_size, random);
            ReferenceCandidates expected(row);
            apply_random_filters(expected, vocab_size, trial);
            candidates.reset(row);
            apply_random_filters(candidates, vocab_size, trial);
            for (int position = 0; position < 4; ++position) {
                const uint64_t key = gumbel::make_key(trial, position, 0);
                ASSERT_EQ(candidates.sample_token(key), expected.sample_token(key));
            }
            ASSERT_EQ(get_remaining_tokens(candidates), expected.get_sorted_token_ids());
        }
    }

    std::set<TokenId> sample_distinct_tokens(int sample_count) {
        std::set<TokenId> tokens;
        for (int seed = 0; seed < sample_count; ++seed)
            tokens.insert(candidates.sample_token(gumbel::make_key(seed, 0, 0)));
        return tokens;
    }

    Candidates candidates{GetParam()->sampling};  ///< shared by all trials, to detect state that survives reset
};

INSTANTIATE_TEST_SUITE_P(Kernels, CandidatesTest, testing::ValuesIn(cpu::list_supported_kernels()),
                         [](const auto& instance) { return std::to_string(instance.index); });

TEST_P(CandidatesTest, MatchesReferenceImplementation) {
    expect_matches_reference(21, 300);
    expect_matches_reference(3001, 120);
    expect_matches_reference(65'536, 2);
}

TEST_P(CandidatesTest, OrdersEqualLogitsByTokenId) {
    candidates.reset(std::vector(4096, 0.3F));
    candidates.apply_top_k(2000);
    candidates.apply_top_p(0.5F);
    EXPECT_THAT(get_remaining_tokens(candidates),
                testing::ElementsAreArray(std::vector(std::from_range, std::views::iota(0, 1001))));
}

TEST_P(CandidatesTest, FindsTopKAcrossExtremeLogits) {
    std::vector<float> row(4000);
    for (size_t token = 0; token < row.size(); ++token) row[token] = -static_cast<float>(token) / 1000;
    row.front() = -suppressed_logit;
    row.back() = -9e7F;
    candidates.reset(row);
    candidates.apply_top_k(1500);
    EXPECT_THAT(get_remaining_tokens(candidates),
                testing::ElementsAreArray(std::vector(std::from_range, std::views::iota(0, 1500))));
}

TEST_P(CandidatesTest, IsGreedyOrUniformAtExtremeTemperatures) {
    std::vector<float> row(20);
    for (size_t token = 0; token < row.size(); ++token) row[token] = -100 * static_cast<float>(token + 1);
    const auto sample_at_temperature = [&](float temperature) {
        candidates.reset(row);
        candidates.set_temperature(temperature);
        return sample_distinct_tokens(500);
    };
    EXPECT_THAT(sample_at_temperature(1e-44F), testing::ElementsAre(0));
    EXPECT_THAT(sample_at_temperature(1e-10F), testing::ElementsAre(0));
    EXPECT_THAT(sample_at_temperature(3e38F), testing::SizeIs(row.size()));
    row[7] = row[9] = -suppressed_logit;
    EXPECT_THAT(sample_at_temperature(1), testing::ElementsAre(7, 9));
}

TEST_P(CandidatesTest, SamplesFirstTokenWhenAllAreSuppressed) {
    std::vector<float> row(2000, suppressed_logit);
    row[0] = masked_logit;
    candidates.reset(row);
    candidates.apply_top_n_sigma(1);
    candidates.apply_xtc(0);
    EXPECT_THAT(sample_distinct_tokens(10), testing::ElementsAre(1));
}

TEST_P(CandidatesTest, ThrowsWhenMaxLogitIsNotFinite) {
    for (const float logit : {masked_logit, -masked_logit, std::nanf("")})
        EXPECT_THROW(candidates.reset(std::vector(2000, logit)), Error);
}

TEST(GumbelNoise, MatchesReferenceOverWholeRange) {
    for (uint64_t step = 0; step < uint64_t{1} << 31; step += 1 + step / 1000) {
        for (const uint32_t bits : {static_cast<uint32_t>(step), ~static_cast<uint32_t>(step)}) {
            ASSERT_NEAR(gumbel::compute_noise(bits), compute_reference_noise(bits), 4e-6) << bits;
            ASSERT_GT(gumbel::compute_noise(bits), gumbel::min_noise);
        }
    }
}

}  // namespace
}  // namespace runnel
