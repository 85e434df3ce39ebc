#include "base/json.h"

#include <format>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace runnel {
namespace {

using testing::HasSubstr;
using testing::Not;

std::string get_parse_error(std::string_view text, size_t max_values = SIZE_MAX) {
    try {
        parse_json(text, "the text", {max_values});
    } catch (const Error& error) {
        return error.what();
    }
    return "accepted";
}

TEST(Json, MatchesNlohmannParser) {
    for (const char* text : {"null", "-7", "18446744073709551615", "2.5", R"("\u00e9\ud83d\ude00")", "[]", "{}",
                             R"({"z":[1,{"b":{},"a":[[],true]}],"":{"y":null},"m":"x"})",
                             R"({"b":1,"a":2,"b":{"b":3,"b":4},"c":5,"a":6,"b":7})"}) {
        EXPECT_EQ(dump_json(parse_json(text, "the text")), Json::parse(text).dump());
    }
}

TEST(Json, EnforcesDepthAndValueCountLimits) {
    const auto make_nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
    EXPECT_EQ(get_parse_error(make_nested(max_json_depth)), "accepted");
    EXPECT_EQ(get_parse_error(make_nested(max_json_depth + 1)), "the text is nested deeper than 128 levels");
    EXPECT_EQ(get_parse_error(R"([1,{"a":2}])", 4), "accepted");
    EXPECT_EQ(get_parse_error(R"([1,{"a":2}])", 3), "the text has more than 3 JSON values");
}

TEST(Json, ErrorIncludesPositionButNotInput) {
    const std::string secret(5000, '7');
    for (const std::string& text :
         {"\"" + secret, "[\"" + secret + "\xff\"]", secret + "e999", "{\"" + secret + "\"}"}) {
        EXPECT_THAT(get_parse_error(text), HasSubstr("the text is not valid JSON: "));
        EXPECT_THAT(get_parse_error(text), Not(HasSubstr("7777")));
    }
    EXPECT_THAT(get_parse_error("{\n  \"a\": ,\n}"), HasSubstr("line 2, column 8"));
    EXPECT_THAT(get_parse_error(""), HasSubstr("unexpected end of input"));
    EXPECT_THAT(get_parse_error(std::string_view("{}\0x", 4)), HasSubstr("zero byte at offset 2"));
}

TEST(Json, PreservesKeyOrderInLargeObject) {
    constexpr int key_count = 50000;
    std::string text = "{";
    for (int i = key_count; i > 0; --i) text += std::format(R"("{}":[{{}}],)", i);
    text.back() = '}';
    EXPECT_TRUE(dump_json(parse_json(text, "the text")) == text);
}

TEST(Json, ReplacesLoneSurrogates) {
    EXPECT_EQ(parse_json(R"("a\ud83d")", "the text"), "a\uFFFD");
    EXPECT_EQ(parse_json(R"("\uDE00\ud83d\ud83d\ude00\ud83d\n")", "the text"), "\uFFFD\uFFFD\U0001F600\uFFFD\n");
    EXPECT_EQ(parse_json(R"("\\ud83d\\\ud83d")", "the text"), "\\ud83d\\\uFFFD");
    EXPECT_THROW(parse_json(R"("\ud83)", "the text"), Error);
}

}  // namespace
}  // namespace runnel
