#include "ops/sampling/penalties.h"

#include <array>
#include <cmath>
#include <random>

#include <gmock/gmock.h>

#include "ops/sampling/logprobs.h"

namespace runnel {
namespace {

constexpr std::array<std::string_view, 6> dry_pieces{"a", "b", "ab", "ba", "c:", ""};

std::vector<float> apply_dry_penalty(std::span<const TokenId> context, const DryOptions& options,
                                     float initial_logit = 0) {
    std::vector<float> logits(dry_pieces.size(), initial_logit);
    static DryPenalty penalty([](TokenId token) { return dry_pieces[token]; });  // static, to detect leaked state
    penalty.apply(logits, context, options);
    return logits;
}

/// Computes the DRY penalty by brute force over every earlier position and every length.
double compute_reference_dry_penalty(std::span<const TokenId> recent, TokenId token, const DryOptions& options) {
    const int size = static_cast<int>(recent.size());
    int tokens_after_breaker = size;
    std::string text;
    for (int i = 0; i < size; ++i) {
        for (const char byte : dry_pieces[recent[i]]) {
            text += byte;
            for (const std::string& breaker : options.breakers) {
                if (text.ends_with(breaker)) tokens_after_breaker = size - 1 - i;
            }
        }
    }
    for (const std::string& breaker : options.breakers) {
        if (dry_pieces[token].contains(breaker)) return 0;
    }
    for (int length = tokens_after_breaker; length >= options.allowed_length; --length) {
        for (int position = std::max(length, 1); position < size; ++position) {
            if (recent[position] == token &&
                std::ranges::equal(recent.first(position).last(length), recent.last(length))) {
                return options.multiplier * std::pow(options.base, length - options.allowed_length);
            }
        }
    }
    return 0;
}

TEST(DryPenalty, MatchesReferenceOnRandomInputs) {
    const std::vector<std::vector<std::string>> breakers{
        {}, {":"}, {"aab", "bb"}, {"abab", ":a"}, {"ba"}, {std::string(63, 'x'), "aba"}};
    std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): failures must be reproducible
    int penalized_count = 0;
    for (int trial = 0; trial < 3000; ++trial) {
        std::vector<TokenId> context(random() % 40);
        const size_t period = 1 + random() % 7;
        for (size_t i = 0; i < context.size(); ++i) {
            context[i] = i >= period && random() % 5 > 0 ? context[i - period] : random() % dry_pieces.size();
        }
        const DryOptions options{0.8F, 1.75F, static_cast<int>(random() % 4), static_cast<int>(random() % 40) - 1,
                                 breakers[random() % breakers.size()]};
        const auto recent = std::span(context).last(std::min<size_t>(context.size(), options.last_n));
        const std::vector<float> logits = apply_dry_penalty(context, options);
        for (TokenId token = 0; token < std::ssize(logits); ++token) {
            ASSERT_FLOAT_EQ(-logits[token], compute_reference_dry_penalty(recent, token, options))
                << "in trial " << trial;
            penalized_count += logits[token] < 0 ? 1 : 0;
        }
    }
    EXPECT_GT(penalized_count, 1000);
}

TEST(DryPenalty, SuppressesButDoesNotMaskVeryLongRepeat) {
    const std::vector<TokenId> context(1 << 20, 0);  // long enough that a quadratic search would time out
    EXPECT_THAT(apply_dry_penalty(context, {.multiplier = 100, .base = 100, .last_n = -1}),
                testing::ElementsAre(suppressed_logit, 0, 0, 0, 0, 0));
    EXPECT_FLOAT_EQ(apply_dry_penalty(context, {.multiplier = 1, .base = 2, .allowed_length = 1021, .last_n = -1})[0],
                    -8);
}

TEST(RepeatPenalty, ResetsCountsBetweenCalls) {
    RepeatPenalty penalty;
    const auto apply_penalty = [&](const std::vector<TokenId>& context) {
        std::vector<float> logits{8, -8, 8};
        penalty.apply(logits, context, {.repeat_penalty = 2, .frequency_penalty = 1, .presence_penalty = 0.5F});
        return logits;
    };
    EXPECT_THAT(apply_penalty({0, 1, 2, 0, 0}), testing::ElementsAre(0.5F, -17.5F, 2.5F));
    EXPECT_THAT(apply_penalty({1, 1, 0}), testing::ElementsAre(2.5F, -18.5F, 8));
}

TEST(Penalties, KeepMaskedTokensMasked) {
    const std::vector<TokenId> context(9, 0);
    std::vector<float> logits = apply_dry_penalty(context, {.multiplier = 1}, masked_logit);
    RepeatPenalty().apply(logits, context, {.presence_penalty = -1});
    EXPECT_THAT(logits, testing::Each(masked_logit));
}

}  // namespace
}  // namespace runnel
