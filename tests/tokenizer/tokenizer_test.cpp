#include "tokenizer/tokenizer.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "formats/metadata.h"
#include "support/piece_tokenizer.h"

namespace runnel {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Strings = std::vector<std::string>;

/// Token ids: 0-2 are control, 3-6 user-defined and 7 unused, followed by normal tokens and printable ASCII.
Metadata make_small_vocabulary() {
    Strings tokens = {"<|startoftext|>",
                      "<|endoftext|>",
                      "<|im_end|>",
                      "<think>",
                      "<image>",
                      "<|tool_call_start|>",
                      "<think> hard",
                      "[PAD7]",
                      "ab",
                      "bc",
                      "abc",
                      "Ġ",
                      "Ġa"};
    for (char letter = '!'; letter <= '~'; ++letter) tokens.emplace_back(1, letter);
    Metadata metadata = make_tokenizer_metadata(tokens, {3, 3, 3, 4, 4, 4, 4, 5}, {"b c", "a b", "ab c", "Ġ a"});
    metadata.set("tokenizer.ggml.bos_token_id", 0U);
    metadata.set("tokenizer.ggml.eos_token_id", 2U);
    return metadata;
}

template <typename T>
Tokenizer make_tokenizer_with(std::string_view key, const T& value) {
    Metadata metadata = make_small_vocabulary();
    metadata.set(key, value);
    return Tokenizer(metadata);
}

/// Encodes `text` and returns the token pieces joined by dots.
std::string format_pieces(const Tokenizer& tokenizer, std::string_view text,
                          const std::vector<ByteRange>& literal_ranges = {}) {
    std::string pieces;
    for (const TokenId token : tokenizer.encode(text, literal_ranges)) {
        pieces.append(pieces.empty() ? "" : ".").append(tokenizer.get_piece(token));
    }
    return pieces;
}

TEST(Tokenizer, RanksMergesByPairUnlessIgnoreMergesIsSet) {
    EXPECT_EQ(format_pieces(make_tokenizer_with("tokenizer.ggml.ignore_merges", false), "abc"), "a.bc");
    EXPECT_EQ(format_pieces(make_tokenizer_with("tokenizer.ggml.ignore_merges", true), "abc"), "abc");
    EXPECT_EQ(format_pieces(Tokenizer(make_small_vocabulary()), "abc"), "abc");
}

TEST(Tokenizer, MatchesLongestAddedToken) {
    EXPECT_EQ(format_pieces(Tokenizer(make_small_vocabulary()), "<<think> hard<think> har"),
              "<.<think> hard.<think>. .h.a.r");
}

TEST(Tokenizer, EncodesSpecialTokenAsTextWhenItOverlapsLiteralRange) {
    const Tokenizer tokenizer(make_small_vocabulary());
    const std::string text = "a<|im_end|>b";
    for (size_t begin = 0; begin <= text.size(); ++begin) {
        for (size_t end = begin; end <= text.size(); ++end) {
            const bool overlaps = std::max<size_t>(begin, 1) < std::min(end, text.size() - 1);
            EXPECT_EQ(format_pieces(tokenizer, text, {{begin, end}}),
                      overlaps ? "a.<.|.i.m._.e.n.d.|.>.b" : "a.<|im_end|>.b");
        }
    }
    EXPECT_EQ(format_pieces(tokenizer, "<image><image><image>", {{0, 1}, {20, 21}}),
              "<.i.m.a.g.e.>.<image>.<.i.m.a.g.e.>");
}

TEST(Tokenizer, LiteralRangesDoNotSplitWords) {
    EXPECT_EQ(format_pieces(Tokenizer(make_small_vocabulary()), "ab a", {{1, 3}}), "ab. a");
}

TEST(Tokenizer, TreatsUserDefinedTokensWithControlSyntaxAsControlTokens) {
    const Tokenizer tokenizer(make_small_vocabulary());
    EXPECT_TRUE(tokenizer.is_control(4) && tokenizer.is_control(5));
    EXPECT_FALSE(tokenizer.is_control(3) || tokenizer.is_control(8) || tokenizer.is_control(-1));
}

TEST(Tokenizer, EncodeLiteralMatchesOnlyNonSpecialAddedTokens) {
    const Tokenizer tokenizer(make_small_vocabulary());
    EXPECT_THAT(tokenizer.encode_literal("<think> hard"), ElementsAre(6));
    EXPECT_GT(tokenizer.encode_literal("<think>").size(), 1);
    EXPECT_GT(tokenizer.encode_literal("<|tool_call_start|>").size(), 1);
}

TEST(Tokenizer, DecodesUnusedIdsAsEmptyText) {
    const Tokenizer tokenizer(make_small_vocabulary());
    EXPECT_EQ(tokenizer.decode(std::vector<TokenId>{7, -1, 12, tokenizer.size(), 2}), " a<|im_end|>");
    EXPECT_TRUE(tokenizer.is_unused(7) && tokenizer.is_unused(tokenizer.size()));
    EXPECT_EQ(tokenizer.find_token("[PAD7]"), std::nullopt);
}

TEST(Tokenizer, FindTokenRequiresExactMatch) {
    const Tokenizer tokenizer(make_small_vocabulary());
    EXPECT_EQ(tokenizer.find_token("<think>"), 3);
    EXPECT_EQ(tokenizer.find_token(" a"), 12);
    EXPECT_EQ(tokenizer.find_token("<think> "), std::nullopt);
    EXPECT_EQ(tokenizer.find_token(""), std::nullopt);
}

TEST(Tokenizer, ReadsBosAndEndOfGenerationTokens) {
    const Tokenizer tokenizer(make_small_vocabulary());
    EXPECT_THAT(std::vector(tokenizer.get_eog_tokens().begin(), tokenizer.get_eog_tokens().end()), ElementsAre(2, 1));
    EXPECT_TRUE(tokenizer.is_eog(1) && !tokenizer.is_eog(0));
    EXPECT_TRUE(tokenizer.should_add_bos());
    EXPECT_FALSE(make_tokenizer_with("tokenizer.ggml.add_bos_token", false).should_add_bos());
    EXPECT_FALSE(make_tokenizer_with("tokenizer.ggml.bos_token_id", -1).should_add_bos());
}

TEST(Tokenizer, AcceptsUnknownPreTokenizerOnlyForLfm2) {
    Metadata metadata = make_small_vocabulary();
    metadata.set("tokenizer.ggml.pre", "default");
    EXPECT_EQ(format_pieces(Tokenizer(metadata), "abc"), "abc");
    metadata.set("general.architecture", "llama");
    EXPECT_THAT([&] { Tokenizer{metadata}; }, ThrowsMessage<Error>(HasSubstr("got 'default'")));
}

TEST(Tokenizer, ErrorNamesInvalidMetadataKey) {
    const auto expect_rejected = [](const char* key, const auto& value) {
        EXPECT_THAT([&] { make_tokenizer_with(key, value); }, ThrowsMessage<Error>(HasSubstr(key)));
    };
    expect_rejected("tokenizer.ggml.model", std::string("llama"));
    expect_rejected("tokenizer.ggml.tokens", Strings{});
    expect_rejected("tokenizer.ggml.token_type", std::vector<int32_t>{1, 1});
    expect_rejected("tokenizer.ggml.merges", Strings{"a b", "abc"});
    expect_rejected("tokenizer.ggml.eos_token_id", 5000U);
}

}  // namespace
}  // namespace runnel
