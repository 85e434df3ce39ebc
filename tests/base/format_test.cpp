#include "base/format.h"

#include <array>
#include <limits>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "base/utf8.h"

namespace runnel {
namespace {

// The expected texts are Python's repr, without its ".0".
TEST(FormatFloat, MatchesPythonForDoubles) {
    const std::vector<std::pair<double, std::string_view>> cases = {
        {0.0, "0"},
        {-0.0, "-0"},
        {1.0, "1"},
        {-12.5, "-12.5"},
        {0.1, "0.1"},
        {100000.0, "100000"},
        {0.0001, "0.0001"},
        {-0.00012, "-0.00012"},
        {0.00001, "1e-05"},
        {0.000012345, "1.2345e-05"},
        {1e15, "1000000000000000"},
        {9999999999999998.0, "9999999999999998"},
        {1e16, "1e+16"},
        {123456789012345680.0, "1.2345678901234568e+17"},
        {5e-324, "5e-324"},
        {-1.7976931348623157e308, "-1.7976931348623157e+308"},
        {-std::numeric_limits<double>::infinity(), "-inf"},
        {std::numeric_limits<double>::quiet_NaN(), "nan"}};
    for (const auto& [value, expected] : cases) EXPECT_EQ(format_float(value), expected);
}

TEST(FormatFloat, UsesShortestDigitsOfSinglePrecision) {
    EXPECT_EQ(format_float(0.1F), "0.1");
    EXPECT_EQ(format_float(0.0001F), "0.0001");
    EXPECT_EQ(format_float(1e15F), "1000000000000000");  // exactly 999999986991104
}

TEST(JoinItems, SeparatesFormattedItems) {
    EXPECT_EQ(join_items(std::vector<int>{}, ", "), "");
    EXPECT_EQ(join_items(std::vector<std::string>{"", "a", "b"}, " or "), " or a or b");
    EXPECT_EQ(join_items(std::array{0.0005F, -100000.0F}, ","), "0.0005,-100000");
}

TEST(ToHex, WritesTwoDigitsPerByte) {
    EXPECT_EQ(to_hex(std::array<uint8_t, 3>{0, 10, 255}), "000aff");
}

TEST(Utf8Truncate, CountsCodePoints) {
    EXPECT_EQ(utf8::truncate("ab", 3), "ab");
    EXPECT_EQ(utf8::truncate("日本語", 2), "日本");
    EXPECT_EQ(utf8::truncate("e\u0301\u0301\u0301", 2), "e\u0301");
    EXPECT_EQ(utf8::truncate("\x80\x80\x80", 2), "\x80\x80");
}

}  // namespace
}  // namespace runnel
