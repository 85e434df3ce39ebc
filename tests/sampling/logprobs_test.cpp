#include "ops/sampling/logprobs.h"

#include <algorithm>
#include <cmath>
#include <random>

#include <gtest/gtest.h>

#include "base/error.h"
#include "ops/sampling/token_array.h"

namespace runnel {
namespace {

TEST(LogSumExp, MatchesDoublePrecisionReference) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must be reproducible
    for (const size_t size : {2, 15, 16, 17, 1000, 65'536}) {
        for (const float deviation : {0.1F, 3.0F, 60.0F}) {
            std::vector<float> logits(size);
            for (float& logit : logits) logit = std::normal_distribution<float>(-5, deviation)(random);
            logits[size / 2] = masked_logit;
            double sum = 0;
            for (const double logit : logits) sum += std::exp(logit);
            // Float rounding adds a relative error of 6e-8 to each term and to the argument of its exponential.
            EXPECT_NEAR(log_sum_exp(logits), std::log(sum), 2e-7) << size << " logits of deviation " << deviation;
        }
    }
}

TEST(LogSumExp, IsIdenticalOnEveryInstructionSet) {
    std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): failures must be reproducible
    std::vector<float> logits(5003);
    for (float& logit : logits) logit = std::normal_distribution<float>(0, 8)(random);
    const int count = static_cast<int>(logits.size());
    const float max_logit = std::ranges::max(logits);
    const double expected = cpu::list_supported_kernels().back()->sampling.sum_exp(logits.data(), count, max_logit);
    for (const cpu::Kernels* kernels : cpu::list_supported_kernels()) {
        EXPECT_EQ(kernels->sampling.find_max_logit(logits.data(), count), max_logit) << kernels->name;
        EXPECT_EQ(kernels->sampling.sum_exp(logits.data(), count, max_logit), expected) << kernels->name;
    }
}

TEST(SelectTopK, MatchesSortedUnmaskedTokens) {
    std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed): failures must be reproducible
    std::vector<float> logits(5003, masked_logit);
    std::vector<TokenId> expected;
    for (TokenId token = 0; token < std::ssize(logits); token += 2) {
        logits[token] = static_cast<float>(random() % 300);
        expected.push_back(token);
    }
    std::ranges::stable_sort(expected, std::greater(), [&](TokenId token) { return logits[token]; });
    std::vector<TokenLogprob> top_tokens;
    for (const size_t count : {0, 1, 20, 700, 6000}) {
        select_top_k(logits, count, top_tokens);
        EXPECT_TRUE(std::ranges::equal(top_tokens, std::span(expected).first(std::min(count, expected.size())), {},
                                       &TokenLogprob::token))
            << count;
    }
}

TEST(LogSumExp, ThrowsWhenOneLogitIsNanOrInfinite) {
    for (const float invalid_logit : {std::nanf(""), -masked_logit}) {
        std::vector<float> logits(100);
        logits[41] = invalid_logit;
        EXPECT_THROW(log_sum_exp(logits), Error);
    }
}

}  // namespace
}  // namespace runnel
