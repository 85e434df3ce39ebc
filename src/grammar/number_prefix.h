#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "grammar/number_rule.h"
#include "grammar/syntax_options.h"

namespace runnel::grammar {

/// A prefix of a number literal. It can always be extended to a number that its rule accepts.
class NumberPrefix {
public:
    explicit NumberPrefix(const NumberRule& rule) : rule_(&rule) {}

    /// Appends `byte`. Returns false, leaving the object invalid, if no accepted literal has the new prefix.
    bool push_byte(char byte, SyntaxOptions syntax);

    bool is_complete(SyntaxOptions syntax) const;

    bool operator==(const NumberPrefix&) const = default;

private:
    enum class Part : uint8_t { Start, Sign, Integer, Point, Fraction, ExponentMarker, ExponentSign, Exponent };
    using MagnitudeRange = NumberRule::MagnitudeRange;

    bool push_digit(char digit, SyntaxOptions syntax);
    bool has_mantissa(SyntaxOptions syntax) const;

    /// Returns the rule's ranges for the current sign. A binary search narrows constants to those that match `digits_`.
    std::span<const MagnitudeRange> find_candidates() const;

    bool is_within(const MagnitudeRange& range) const;
    bool can_complete_fixed_point(const MagnitudeRange& range, SyntaxOptions syntax) const;
    bool can_complete_mantissa(const MagnitudeRange& range, SyntaxOptions syntax) const;
    bool can_complete_exponent(const MagnitudeRange& range) const;

    /// Returns the minimum and maximum exponent that put the current mantissa within `range`.
    std::pair<int, int> compute_exponent_range(const MagnitudeRange& range) const;

    /// Returns the place value of the last digit, in the units of a fixed-point rule.
    Int128 compute_last_digit_units() const { return compute_power_of_ten(rule_->decimal_count - fraction_length_); }

    const NumberRule* rule_;
    std::string digits_;  ///< mantissa digits, without leading zeros and digits finer than a fixed-point unit
    int order_ = 0;       ///< the mantissa is 0.digits * 10^order
    int integer_length_ = 0;
    int fraction_length_ = 0;
    int exponent_length_ = 0;
    int exponent_ = 0;
    Part part_ = Part::Start;
    bool negative_ = false;
    bool negative_exponent_ = false;
};

}  // namespace runnel::grammar
