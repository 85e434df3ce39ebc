// Compares a backend's BatchSampler with the host's Sampler, whose distributions tests/sampling checks against NumPy.

#include <gmock/gmock.h>

#include "base/error.h"
#include "ops/fixture.h"
#include "sampling/parity_constraint.h"

namespace runnel {
namespace {

class Sampling : public OpsTest {
protected:
    static constexpr int vocab_size = 5003;

    /// Samples `chains` from `logits`, and expects the tokens that Sampler gives one row at a time.
    void expect_host_tokens(TestMatrix logits, const std::vector<SamplingChain>& chains) {
        TestMatrix host_logits = logits.clone();
        std::vector<SampledTokens> results(chains.size());
        sampler->submit(logits.get_device_rows(), chains, results);
        sampler->collect();
        for (size_t i = 0; i < chains.size(); ++i) {
            SamplingRequest request = chains[i].request;
            std::vector<TokenId> context(std::from_range, request.context);
            ASSERT_FALSE(results[i].tokens.empty()) << "chain " << i;
            for (int row = chains[i].first_row; const GeneratedToken& actual : results[i].tokens) {
                request.context = context;
                const GeneratedToken expected = host_sampler.sample_token(host_logits[row++], request);
                EXPECT_EQ(actual.token, expected.token) << "chain " << i;
                EXPECT_EQ(actual.logprob, expected.logprob) << "chain " << i;
                context.push_back(expected.token);
            }
            sampled_count += static_cast<int>(results[i].tokens.size());
        }
    }

    /// Gives the context's, biased and suppressed tokens the highest logits, so that their adjustments matter.
    TestMatrix make_logits(int row_count, float std_dev) {
        TestMatrix logits = make_random_matrix(row_count, vocab_size, std_dev);
        for (int row = 0; row < row_count; ++row) {
            for (int token = 0; token < 8; ++token)
                logits.at(row, token) = (4 + 0.1F * logits.at(row, token)) * std_dev;
        }
        return logits;
    }

    const std::vector<TokenId> prompt{2, 3, 4, 3, 5, 3, 4};
    std::unique_ptr<BatchSampler> sampler = backend.create_sampler({vocab_size, {0}, {1}});
    Sampler host_sampler{{0}, {1}, {}};
    int sampled_count = 0;
};

TEST_P(Sampling, MatchesHostForEachSamplerInOneBatch) {
    using enum SamplerKind;
    std::vector<SamplingOptions> options{
        {},
        {.temperature = 0},
        {.temperature = 1e-38F},
        {.temperature = 3, .top_k = 2},
        {.temperature = 3, .top_k = 128},
        {.temperature = 3, .top_p = 0.3F},
        {.temperature = 3, .top_p = 0},
        {.temperature = 3, .min_p = 0.1F},
        {.temperature = 2, .top_k = 40, .top_p = 0.7F, .min_p = 0.02F},
        {.temperature = 0, .repeat_penalty = 1.2F, .repeat_last_n = 3},
        {.temperature = 0.3F, .frequency_penalty = -0.3F, .presence_penalty = 0.5F, .repeat_last_n = -1},
        {.temperature = 0, .logit_bias = {{9, 6}, {2, -INFINITY}, {9, 6}, {0, 100}}},
        // A GPU leaves these to the host:
        {.temperature = 3, .top_k = 129},
        {.typical_p = 0.5F},
        {.temperature = 3, .top_p = 0.3F, .order = {Temperature, TopP}},
    };
    for (const float std_dev : {0.5F, 1.0F, 2.0F}) {
        std::vector<SamplingChain> chains;
        for (SamplingOptions& entry : options) {
            entry.seed = random();
            chains.push_back({{&entry, prompt, random() % 2 == 0}, static_cast<int>(chains.size())});
        }
        expect_host_tokens(make_logits(static_cast<int>(chains.size()), std_dev), chains);
    }
}

TEST_P(Sampling, SelectsTopKFromEqualAndClusteredLogits) {
    TestMatrix logits = make_zeros(6, vocab_size);
    std::vector<SamplingOptions> options(6, {.temperature = 100, .top_k = 100});
    std::vector<SamplingChain> chains;
    for (int row = 0; row < 6; ++row) {
        // In odd rows, few of a GPU's threads read all the large logits, so its first bound on the top k is too low.
        for (int token = 0; token < vocab_size && row % 2 == 1; ++token)
            logits.at(row, token) = -static_cast<float>(token % 1024);
        options[row].seed = row;
        chains.push_back({{&options[row], prompt}, row});
    }
    expect_host_tokens(std::move(logits), chains);
}

TEST_P(Sampling, AppliesConstraintsAndReportsRawLogprobs) {
    const SamplingOptions options{.temperature = 0.5F, .top_k = 20, .repeat_penalty = 1.3F};
    OddTokensOnly odd;
    EvenTokensOnly even;
    TestMatrix logits = make_logits(5, 1);
    for (int row = 1; row < 5; ++row) std::ranges::copy(logits[0], logits[row].begin());
    expect_host_tokens(std::move(logits), {{{&options, prompt, false, 2}, 0},
                                           {{&options, prompt, false, {}, &odd}, 1},
                                           {{&options, prompt, false, {}, &even}, 2},
                                           {{&options, prompt, false, 0, &odd}, 3},
                                           {{&options, prompt, false, 0, &even}, 4}});
}

TEST_P(Sampling, VerifiesDraftsAndPenalizesThem) {
    const SamplingOptions options{.temperature = 0, .presence_penalty = 5};
    TestMatrix logits = make_zeros(4, vocab_size);
    for (int row = 0; row < 4; ++row) std::ranges::copy(std::array{4.0F, 3.0F, 2.0F, 1.0F}, &logits.at(row, 10));
    const std::array drafts{10, 11, 13};
    expect_host_tokens(std::move(logits), {{{&options, prompt}, 0, drafts}});
    EXPECT_EQ(sampled_count, 3);  // 10, 11 and 12
}

TEST_P(Sampling, PenalizesTokenOfUncollectedStep) {
    if (!backend.get_capabilities().is_asynchronous) GTEST_SKIP() << "no token stays on the device";
    const SamplingOptions options{.temperature = 0, .presence_penalty = 5};
    std::array logits{make_zeros(1, vocab_size), make_zeros(1, vocab_size)};
    const std::array chains{SamplingChain{{&options, prompt}}, SamplingChain{{&options, prompt}, 0, {}, true}};
    std::array<SampledTokens, 2> results;
    for (int step = 0; step < 2; ++step) {
        std::ranges::copy(std::array{4.0F, 3.0F}, &logits[step].at(0, 10));
        sampler->submit(logits[step].get_device_rows(), {&chains[step], 1}, {&results[step], 1});
        EXPECT_NE(sampler->get_device_tokens(), nullptr);
    }
    for (int step = 0; step < 2; ++step) {
        sampler->collect();
        EXPECT_EQ(results[step].tokens.at(0).token, 10 + step);
    }
}

TEST_P(Sampling, FailsOnlyTheRowWithNanLogits) {
    const SamplingOptions options{.top_p = 0.9F};
    TestMatrix logits = make_logits(2, 1);
    std::ranges::fill(logits[0], NAN);
    const std::array chains{SamplingChain{{&options, prompt}, 0}, SamplingChain{{&options, prompt}, 1}};
    std::array<SampledTokens, 2> results;
    sampler->submit(logits.get_device_rows(), chains, results);
    sampler->collect();
    ASSERT_NE(results[0].failure, nullptr);
    EXPECT_THROW(std::rethrow_exception(results[0].failure), Error);
    EXPECT_THAT(results[1].tokens, testing::SizeIs(1));
}

INSTANTIATE_TEST_SUITE_P(BestSet, Sampling, testing::ValuesIn(append_gpu({cpu::list_supported_kernels().front()})),
                         get_device_name);

}  // namespace
}  // namespace runnel
