#include "service/stop_matcher.h"

#include <random>

#include <gtest/gtest.h>

namespace runnel {
namespace {

/// Reference implementation: returns the prefix of `text` that can be released, found by brute-force search.
std::string compute_expected_text(const std::string& text, const std::vector<std::string>& stop_strings,
                                  bool& is_stopped) {
    size_t end = std::string::npos;
    for (const std::string& stop : stop_strings) end = std::min(end, text.find(stop));
    is_stopped = end != std::string::npos;
    if (is_stopped) return text.substr(0, end);
    for (end = 0; end < text.size(); ++end) {
        for (const std::string& stop : stop_strings) {
            if (stop.starts_with(text.substr(end))) return text.substr(0, end);
        }
    }
    return text;
}

TEST(StopMatcher, MatchesReferenceAfterEveryPiece) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must be repeatable
    const auto make_random_text = [&random](size_t min_length, size_t max_length) {
        std::string text(min_length + random() % (max_length - min_length + 1), 'a');
        for (char& c : text) c = random() % 3 == 0 ? 'b' : 'a';
        return text;
    };
    int match_count = 0;
    for (int trial = 0; trial < 2000; ++trial) {
        const std::vector<std::string> stop_strings = {make_random_text(2, 9), make_random_text(4, 9),
                                                       make_random_text(5, 9)};
        StopMatcher matcher(stop_strings);
        std::string text;
        std::string released;
        bool is_stopped = false;
        while (!is_stopped && text.size() < 20) {
            const std::string piece = make_random_text(0, 5);
            text += piece;
            released += matcher.feed(piece);
            ASSERT_EQ(released, compute_expected_text(text, stop_strings, is_stopped));
            ASSERT_EQ(!matcher.get_match().empty(), is_stopped);
        }
        ASSERT_TRUE(text.starts_with(released + matcher.get_match()));
        ASSERT_EQ(released + matcher.flush(), is_stopped ? released : text);
        match_count += is_stopped;
    }
    EXPECT_GT(match_count, 500);
    EXPECT_LT(match_count, 1900);
}

TEST(StopMatcher, MatchesControlTokenOnlyInFull) {
    StopMatcher matcher({"", "call", "ab", "<|end|>"});
    EXPECT_EQ(matcher.feed("xa"), "x");
    EXPECT_EQ(matcher.feed_control_token("<|call|>"), "a<|call|>");
    EXPECT_EQ(matcher.feed("ba"), "b");
    EXPECT_EQ(matcher.get_match(), "");
    EXPECT_EQ(matcher.feed_control_token("<|end|>"), "a");
    EXPECT_EQ(matcher.get_match(), "<|end|>");
}

}  // namespace
}  // namespace runnel
