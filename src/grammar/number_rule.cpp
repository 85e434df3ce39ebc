#include "grammar/number_rule.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <format>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "base/format.h"

namespace runnel::grammar {
namespace {

using Decimal = NumberRule::Decimal;
using MagnitudeRange = NumberRule::MagnitudeRange;

constexpr double max_abs_units = 9.9e36;
constexpr int max_decimals = 18;
constexpr double max_divisor = 1e15;
constexpr int zero_order = -10000;
constexpr double max_double = std::numeric_limits<double>::max();

/// Returns the shortest decimal that round-trips to `magnitude`.
Decimal to_decimal(double magnitude) {
    if (magnitude == 0) return {"", zero_order};
    std::array<char, 32> buffer{};
    char* end = std::to_chars(buffer.begin(), buffer.end(), magnitude, std::chars_format::scientific).ptr;
    const std::string text(buffer.begin(), end);
    const size_t exponent_offset = text.find('e');
    Decimal decimal{text.substr(0, exponent_offset), std::stoi(text.substr(exponent_offset + 1)) + 1};
    std::erase(decimal.digits, '.');
    return decimal;
}

/// Returns the nearest integer that satisfies `bound`. `direction` is 1 for a lower bound and -1 for an upper bound.
Int128 round_to_integer(const NumberBound& bound, int direction) {
    const double value = std::clamp(bound.value, -2 * max_abs_units, 2 * max_abs_units);
    const double rounded = direction > 0 ? std::ceil(value) : std::floor(value);
    const int step = bound.exclusive && rounded == value ? direction : 0;
    return bound.exact_integer.value_or(static_cast<Int128>(rounded)) + step;
}

double round_to_double(const NumberBound& bound, int direction) {
    const bool rounded_outward =
        bound.exact_integer && (*bound.exact_integer - static_cast<Int128>(bound.value)) * direction > 0;
    if (!bound.exclusive && !rounded_outward) return bound.value;
    return std::nextafter(bound.value, direction * std::numeric_limits<double>::infinity());
}

/// Shifts decimal digits instead of multiplying, because 0.07 * 100 exceeds 7 in floating point.
Int128 round_to_units(const NumberBound& bound, int direction, int decimal_count) {
    if (decimal_count == 0) return round_to_integer(bound, direction);
    const double value = std::clamp(round_to_double(bound, direction), -max_double, max_double);
    const int sign = value < 0 ? -1 : 1;
    auto [digits, order] = to_decimal(std::abs(value));
    const int integer_digit_count = std::max(order + decimal_count, 0);
    if (integer_digit_count > max_integer_digits) return sign * compute_power_of_ten(max_integer_digits);
    const bool rounds_up = std::ssize(digits) > integer_digit_count && sign == direction;
    digits.resize(integer_digit_count, '0');
    return sign * (parse_digits(digits) + (rounds_up ? 1 : 0));
}

/// Returns the least common multiple of `divisors` (and of 1, if `integer`), or nullopt on overflow.
std::optional<Divisor> compute_lcm(const std::vector<Divisor>& divisors, bool integer) {
    Divisor common{1, integer ? 1U : 0U};
    for (const auto& [numerator, denominator] : divisors) {
        const uint64_t factor = common.numerator / std::gcd(common.numerator, numerator);
        if (__builtin_mul_overflow(factor, numerator, &common.numerator)) return std::nullopt;
        common.denominator = std::gcd(common.denominator, denominator);
    }
    return common;
}

void set_fixed_point_ranges(NumberRule& rule, const NumberLimits& limits, Divisor divisor) {
    while (compute_power_of_ten(rule.decimal_count) % divisor.denominator != 0) ++rule.decimal_count;
    const Int128 scale = compute_power_of_ten(rule.decimal_count);
    rule.divisor = scale / divisor.denominator * divisor.numerator;

    auto high = static_cast<Int128>(max_abs_units);
    Int128 low = -high;
    for (const auto& bound : limits.lower) low = std::max(low, round_to_units(bound, 1, rule.decimal_count));
    for (const auto& bound : limits.upper) high = std::min(high, round_to_units(bound, -1, rule.decimal_count));
    const auto add_range = [&rule](std::vector<MagnitudeRange>& ranges, Int128 from, Int128 to) {
        if (contains_multiple(from, to, rule.divisor)) ranges.push_back({from, to});
    };
    add_range(rule.positive, std::max<Int128>(low, 0), high);
    add_range(rule.negative, std::max<Int128>(-high, 1), -low);
    rule.min_value = static_cast<double>(low) / static_cast<double>(scale);
    rule.max_value = static_cast<double>(high) / static_cast<double>(scale);
}

void set_real_ranges(NumberRule& rule, const NumberLimits& limits) {
    double low = -max_double;
    double high = max_double;
    for (const NumberBound& bound : limits.lower) low = std::max(low, round_to_double(bound, 1));
    for (const NumberBound& bound : limits.upper) high = std::min(high, round_to_double(bound, -1));
    if (low > high) return;
    const auto make_range = [](double from, double to) {
        // If zero is excluded, a model that prefers zero would otherwise write 323 zeros after the decimal point.
        constexpr double min_nonzero = 1e-30;
        if (from == std::numeric_limits<double>::denorm_min() && to > min_nonzero) from = min_nonzero;
        return MagnitudeRange{0, 0, to_decimal(std::max(from, 0.0)), to_decimal(to)};
    };
    if (high >= 0) rule.positive.push_back(make_range(low, high));
    if (low < 0) rule.negative.push_back(make_range(-high, -low));
    rule.min_value = low;
    rule.max_value = high;
}

bool is_constant(const NumberRule& rule) {
    if (rule.positive.size() + rule.negative.size() != 1 || rule.decimal_count != 0) return false;
    const MagnitudeRange& range = rule.positive.empty() ? rule.negative[0] : rule.positive[0];
    return rule.is_fixed_point ? range.min_units == range.max_units : rule.min_value == rule.max_value;
}

void add_constant(NumberRule& merged_rule, const NumberRule& constant) {
    const bool is_first = merged_rule.positive.empty() && merged_rule.negative.empty();
    merged_rule.min_value = is_first ? constant.min_value : std::min(merged_rule.min_value, constant.min_value);
    merged_rule.max_value = is_first ? constant.max_value : std::max(merged_rule.max_value, constant.max_value);
    const bool negative = constant.positive.empty();
    MagnitudeRange range = negative ? constant.negative[0] : constant.positive[0];
    if (constant.is_fixed_point) range.min.digits = trim_trailing_zeros(std::format("{}", range.min_units));
    (negative ? merged_rule.negative : merged_rule.positive).push_back(std::move(range));
}

}  // namespace

Divisor Divisor::from_double(double value) {
    if (value <= 0 || value > max_divisor)
        throw_error("expected a number above 0 and up to {}", format_float(max_divisor));
    const auto [digits, order] = to_decimal(value);
    const int decimal_count = static_cast<int>(digits.size()) - order;
    if (decimal_count <= 0) return {static_cast<uint64_t>(value), 1};
    if (decimal_count > max_decimals) throw_error("the value has more than {} decimal places", max_decimals);
    const auto numerator = static_cast<uint64_t>(parse_digits(digits));
    const auto denominator = static_cast<uint64_t>(compute_power_of_ten(decimal_count));
    const uint64_t common = std::gcd(numerator, denominator);
    return {numerator / common, denominator / common};
}

std::optional<NumberRule> NumberRule::from_limits(const NumberLimits& limits, bool integer) {
    NumberRule rule{.is_fixed_point = integer || !limits.divisors.empty()};
    if (!rule.is_fixed_point) {
        set_real_ranges(rule, limits);
    } else if (const std::optional<Divisor> divisor = compute_lcm(limits.divisors, integer)) {
        set_fixed_point_ranges(rule, limits, *divisor);
    }
    return rule.positive.empty() && rule.negative.empty() ? std::nullopt : std::optional(std::move(rule));
}

bool NumberRule::may_overlap(const NumberRule& other) const {
    const double from = std::max(min_value, other.min_value);
    const double to = std::min(max_value, other.max_value);
    return is_integer() || other.is_integer() ? std::ceil(from) <= to : from <= to;
}

void merge_constants(std::vector<NumberRule>& rules) {
    std::array<NumberRule, 2> merged_rules = {NumberRule{.is_fixed_point = true}, NumberRule{.is_fixed_point = false}};
    for (const NumberRule& rule : rules) {
        if (is_constant(rule)) add_constant(merged_rules[rule.is_fixed_point ? 0 : 1], rule);
    }
    std::erase_if(rules, is_constant);
    for (NumberRule& rule : merged_rules) {
        const auto by_digits = [](const auto& a, const auto& b) { return a.min.digits < b.min.digits; };
        std::ranges::sort(rule.positive, by_digits);
        std::ranges::sort(rule.negative, by_digits);
        if (!rule.positive.empty() || !rule.negative.empty()) rules.push_back(std::move(rule));
    }
}

Int128 parse_digits(std::string_view digits) {
    Int128 value = 0;
    for (const char digit : digits) value = value * 10 + (digit - '0');
    return value;
}

Int128 compute_power_of_ten(int exponent) {
    Int128 power = 1;
    for (int i = 0; i < exponent; ++i) power *= 10;
    return power;
}

}  // namespace runnel::grammar
