#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace runnel::grammar {

__extension__ using Int128 = __int128;

constexpr int max_integer_digits = 37;  ///< ten times such a value still fits in an Int128

struct NumberBound {
    double value = 0;
    std::optional<Int128> exact_integer;  ///< set if the schema wrote an integer
    bool exclusive = false;
};

/// A `multipleOf` value as a fraction in lowest terms.
struct Divisor {
    uint64_t numerator = 1;
    uint64_t denominator = 1;

    /// Converts the shortest decimal form of `value`, so 0.1 is exactly 1/10. Throws Error if `value` is out of range.
    static Divisor from_double(double value);
};

/// The numeric keywords of a schema.
struct NumberLimits {
    std::vector<NumberBound> lower;
    std::vector<NumberBound> upper;
    std::vector<Divisor> divisors;
};

/// A set of numbers, stored as ranges of absolute values for each sign.
struct NumberRule {
    /// The value 0.digits * 10^order, without leading or trailing zeros. Zero has no digits and the lowest order.
    struct Decimal {
        std::string digits;
        int order = 0;
    };

    /// An inclusive range. A fixed-point rule uses `min_units` and `max_units`; other rules use `min` and `max`.
    struct MagnitudeRange {
        Int128 min_units = 0;
        Int128 max_units = 0;
        Decimal min;
        Decimal max;
    };

    /// Returns nullopt if no number satisfies `limits`. Every accepted literal is within the bounds both as an exact
    /// decimal and after rounding to a double.
    static std::optional<NumberRule> from_limits(const NumberLimits& limits, bool integer);

    bool is_integer() const { return is_fixed_point && decimal_count == 0; }

    /// Returns false only if the rules have no number in common.
    bool may_overlap(const NumberRule& other) const;

    bool is_fixed_point = false;  ///< accepts only multiples of `divisor` units, without an exponent
    int decimal_count = 0;        ///< one unit is 10^-decimal_count
    Int128 divisor = 1;           ///< in units

    // Each vector holds at most one range, or else constants sorted by `min.digits`.
    std::vector<MagnitudeRange> positive;
    std::vector<MagnitudeRange> negative;

    // Bounds of the set, rounded to double.
    double min_value = 0;
    double max_value = 0;
};

/// Merges constants into one rule for integers and one for other numbers, so that a long `enum` needs few parse states.
void merge_constants(std::vector<NumberRule>& rules);

/// `digits` must have at most `max_integer_digits` digits.
Int128 parse_digits(std::string_view digits);
Int128 compute_power_of_ten(int exponent);

inline std::string_view trim_trailing_zeros(std::string_view digits) {
    return digits.substr(0, digits.find_last_not_of('0') + 1);
}

inline bool contains_multiple(Int128 min, Int128 max, Int128 divisor) {
    return min <= max && max / divisor * divisor >= min;
}

}  // namespace runnel::grammar
