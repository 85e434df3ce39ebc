#include "ops/sampling/sampler.h"

#include <cmath>

#include <gmock/gmock.h>

#include "base/error.h"
#include "sampling/parity_constraint.h"

namespace runnel {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

std::vector<float> make_logits(std::vector<float> probabilities) {
    for (float& value : probabilities) value = std::log(value) + 3;
    return probabilities;
}

TokenId sample_token(std::vector<float> logits, const SamplingOptions& options,
                     const std::vector<TokenId>& context = {}, TokenConstraint* constraint = nullptr) {
    return Sampler({}, {}, {})
        .sample_token(logits, {.options = &options, .context = context, .constraint = constraint})
        .token;
}

/// Over 5,000 seeds, a frequency's standard deviation is at most 0.0071; the tolerance is four standard deviations.
void expect_frequencies(SamplingOptions options, const std::vector<double>& expected,
                        TokenConstraint* constraint = nullptr) {
    constexpr int sample_count = 5000;
    std::vector<double> frequencies(expected.size());
    for (options.seed = 0; options.seed < sample_count; ++options.seed) {
        frequencies[sample_token(make_logits({0.1F, 0.4F, 0.2F, 0.3F}), options, {}, constraint)] += 1.0 / sample_count;
    }
    EXPECT_THAT(frequencies, Pointwise(DoubleNear(0.028), expected));
    for (size_t i = 0; i < frequencies.size(); ++i) EXPECT_EQ(frequencies[i] == 0, expected[i] == 0);
}

TEST(Sampler, SamplesFromFilteredDistribution) {
    expect_frequencies({}, {0.1, 0.4, 0.2, 0.3});
    expect_frequencies({.temperature = 0.5F}, {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0});
    expect_frequencies({.top_k = 2}, {0, 4 / 7.0, 0, 3 / 7.0});
    expect_frequencies({.top_p = 0.75F}, {0, 4 / 9.0, 2 / 9.0, 3 / 9.0});
    expect_frequencies({.min_p = 0.6F}, {0, 4 / 7.0, 0, 3 / 7.0});
    expect_frequencies({.top_k = 3, .top_p = 0.75F}, {0, 4 / 7.0, 0, 3 / 7.0});
    expect_frequencies({.top_k = 100, .top_p = 0, .min_p = 1}, {0, 1, 0, 0});
    expect_frequencies({.logit_bias = {{0, std::log(11.0F)}}}, {0.55, 0.2, 0.1, 0.15});
    OddTokensOnly constraint;
    expect_frequencies({}, {0, 4 / 7.0, 0, 3 / 7.0}, &constraint);
}

TEST(Sampler, VariesRandomNumberByPosition) {
    std::vector<int> counts(2);
    for (int position = 0; position < 200; ++position)
        ++counts[sample_token({0, 0}, {}, std::vector<TokenId>(position))];
    EXPECT_NEAR(counts[0], 100, 29);  // four standard deviations
}

TEST(Sampler, GreedyBreaksTiesByTokenId) {
    EXPECT_EQ(sample_token({1, 5, 2, 5, 5, 0}, {.temperature = 0}), 1);
}

TEST(Sampler, PenaltiesCountRecentTokens) {
    const auto sample_greedy = [](std::vector<float> logits, SamplingOptions options) {
        options.temperature = 0;
        return sample_token(std::move(logits), options, {2, 0, 0, 0, 1});
    };
    EXPECT_EQ(sample_greedy({4, 0, 0, 2.1F}, {.repeat_penalty = 2}), 3);
    EXPECT_EQ(sample_greedy({4, 0, 0, 1.9F}, {.repeat_penalty = 2}), 0);
    EXPECT_EQ(sample_greedy({-1, -9, -9, -1.9F}, {.repeat_penalty = 2}), 3);
    EXPECT_EQ(sample_greedy({4, 2.1F, 0, 0}, {.frequency_penalty = 1}), 1);
    EXPECT_EQ(sample_greedy({4, 0, 0, 2.9F}, {.presence_penalty = 1}), 0);
    EXPECT_EQ(sample_greedy({0, 0, 4, 3.5F}, {.presence_penalty = 1, .repeat_last_n = 4}), 2);
    EXPECT_EQ(sample_greedy({0, 0, 4, 3.5F}, {.presence_penalty = 1, .repeat_last_n = -1}), 3);
}

TEST(Sampler, SamplesSuppressedTokenOnlyWhenConstraintRequiresIt) {
    Sampler sampler({0}, {1}, {});
    const SamplingOptions options{.temperature = 0};
    OddTokensOnly constraint;
    const auto sample_greedy = [&](std::vector<float> logits, SamplingRequest request) {
        request.options = &options;
        return sampler.sample_token(logits, request).token;
    };
    EXPECT_EQ(sample_greedy({9, 5, 1}, {}), 1);
    EXPECT_EQ(sample_greedy({9, 5, 1}, {.ignore_eos = true}), 2);
    EXPECT_EQ(sample_greedy({9, 5, 1}, {.ignore_eos = true, .constraint = &constraint}), 1);
}

TEST(Sampler, ReportsLogprobsOfRawLogits) {
    std::vector<float> logits = make_logits({0.1F, 0.4F, 0.2F, 0.3F});
    const SamplingOptions options{.temperature = 0, .logit_bias = {{0, 50}}};
    const GeneratedToken token = Sampler({}, {}, {}).sample_token(logits, {.options = &options, .top_logprobs = 2});
    EXPECT_EQ(token.token, 0);
    EXPECT_NEAR(token.logprob, std::log(0.1), 1e-6);
    ASSERT_EQ(token.alternatives.size(), 2);
    EXPECT_EQ(token.alternatives[1].token, 3);
    EXPECT_NEAR(token.alternatives[1].logprob, std::log(0.3), 1e-6);
}

TEST(Sampler, ThrowsWhenLogitsAreNan) {
    EXPECT_THROW(sample_token({std::nanf(""), std::nanf("")}, {}), Error);
    std::vector logits(2, std::nanf(""));
    const SamplingOptions options;
    OddTokensOnly constraint;
    Sampler sampler({0}, {}, {});
    EXPECT_THROW(sampler.resample_constrained(logits, {.options = &options, .constraint = &constraint}), Error);
    EXPECT_THROW(sampler.sample_token(logits, {.options = &options}), Error);
}

TEST(Sampler, ResampleConstrainedMatchesRetryInSampleToken) {
    const std::vector<float> row{2, 0.5F, 1, 0.2F, 2, 0.9F, 1, 1.5F, 0, 0.7F};
    const std::vector<TokenId> context{5, 1, 5};
    SamplingOptions options{.top_k = 4, .presence_penalty = 0.5F, .logit_bias = {{3, 1}}};
    OddTokensOnly constraint;
    Sampler sampler({7}, {}, {});
    int retry_count = 0;
    for (; options.seed < 200; ++options.seed) {
        std::vector logits = row;
        if (sampler.sample_token(logits, {.options = &options, .context = context}).token % 2 == 1) continue;
        ++retry_count;
        const SamplingRequest request{.options = &options, .context = context, .constraint = &constraint};
        logits = row;
        const TokenId expected = sampler.sample_token(logits, request).token;
        logits = row;
        ASSERT_EQ(sampler.resample_constrained(logits, request), expected);
    }
    EXPECT_GT(retry_count, 100);
}

TEST(SamplerChain, OmitsSamplersWithoutEffect) {
    using enum SamplerKind;
    const auto list_samplers = [](const SamplingOptions& options) {
        return SamplerOrder(std::from_range, build_sampler_chain(options, 0));
    };
    EXPECT_THAT(list_samplers({}), ElementsAre(Temperature));
    EXPECT_THAT(list_samplers({.top_k = 5, .min_p = 0.1F, .repeat_penalty = 2}),
                ElementsAre(Penalties, TopK, MinP, Temperature));
    EXPECT_THAT(list_samplers({.temperature = 0, .top_k = 5, .top_p = 0.5F}), ElementsAre(Temperature));
    EXPECT_THAT(list_samplers({.temperature = 0, .top_k = 5, .typical_p = 0.5F}),
                ElementsAre(TopK, TypicalP, Temperature));
    EXPECT_THAT(list_samplers({.top_k = 5, .order = {TopP, TopK}}), ElementsAre(TopK));
}

}  // namespace
}  // namespace runnel
