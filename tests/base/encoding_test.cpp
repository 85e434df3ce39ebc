#include <cmath>

#include <gtest/gtest.h>

#include "base/half.h"
#include "base/utf8.h"

namespace runnel {
namespace {

TEST(Half, MatchesIeeeBinary16) {
    for (Half bits = 0; bits < 0x7C00; ++bits) {
        const int exponent = bits >> 10;
        const float value =
            std::ldexp(static_cast<float>((bits & 0x3FF) + (exponent > 0 ? 1024 : 0)), std::max(exponent, 1) - 25);
        ASSERT_EQ(half_to_float(bits), value);
        ASSERT_EQ(float_to_half(-value), bits | 0x8000);
        const float midpoint = value + std::ldexp(1.0F, std::max(exponent, 1) - 26);
        ASSERT_EQ(float_to_half(midpoint), bits + bits % 2);
        ASSERT_EQ(float_to_half(std::nextafter(midpoint, 0.0F)), bits);
        ASSERT_EQ(float_to_half(std::nextafter(midpoint, 1e9F)), bits + 1);
    }
    EXPECT_TRUE(std::isnan(half_to_float(float_to_half(std::nanf("")))));
    EXPECT_TRUE(std::isinf(half_to_float(float_to_half(1e9F))));
}

TEST(Utf8, RoundTripsAllSequenceLengths) {
    std::string text;
    for (const char32_t code_point : {U'a', U'é', U'€', U'🙂'}) {
        const size_t start = text.size();
        utf8::append(text, code_point);
        EXPECT_EQ(utf8::decode(std::string_view(text).substr(start)).code_point, code_point);
    }
    EXPECT_EQ(text, "aé€🙂");
}

// The inputs are the example in table 3-8 of the Unicode Standard and the sequences that table 3-7 excludes.
TEST(Utf8, SanitizeReplacesMaximalInvalidSubparts) {
    EXPECT_EQ(utf8::sanitize("\x61\xF1\x80\x80\xE1\x80\xC2\x62\x80\x63\x80\xBF\x64"),
              "a\uFFFD\uFFFD\uFFFDb\uFFFDc\uFFFD\uFFFDd");
    for (const char* invalid : {"\xC0\xAF", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF4\x90\x80\x80"})
        EXPECT_FALSE(utf8::is_valid(invalid));
}

TEST(Utf8, CompleteSizeExcludesOnlyValidIncompleteSequence) {
    EXPECT_EQ(utf8::get_complete_size("a\xF0\x9F\x99"), 1);
    EXPECT_EQ(utf8::get_complete_size("a🙂"), 5);
    EXPECT_EQ(utf8::get_complete_size("a\xED\xA0"), 3);
}

}  // namespace
}  // namespace runnel
