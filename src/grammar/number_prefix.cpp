#include "grammar/number_prefix.h"

#include <algorithm>
#include <limits>
#include <string_view>

#include "grammar/lexical.h"

namespace runnel::grammar {
namespace {

constexpr int max_real_digits = 40;     // exceeded only if a bound requires more digits
constexpr int max_redundant_zeros = 4;  // leading zeros, or zeros after the last fixed-point decimal
constexpr int max_exponent_digits = 3;
constexpr int max_exponent = 999;

/// Returns whether appending at most `max_extra_digits` digits to a number in [first, last] can give a multiple of
/// `divisor` in [low, high].
bool can_extend(Int128 first, Int128 last, int max_extra_digits, Int128 low, Int128 high, Int128 divisor) {
    for (int i = 0; i <= max_extra_digits && first <= high; ++i, first *= 10, last = last * 10 + 9) {
        if (contains_multiple(std::max(first, low), std::min(last, high), divisor)) return true;
    }
    return false;
}

/// Returns the largest order at which 0.digits * 10^order does not exceed `high`.
int compute_max_order(std::string_view digits, const NumberRule::Decimal& high) {
    return high.order - (trim_trailing_zeros(digits) > high.digits ? 1 : 0);
}

/// Returns whether appending digits to 0.digits * 10^order can make it at least `low`.
bool can_reach(std::string_view digits, int order, const NumberRule::Decimal& low) {
    if (order != low.order) return order > low.order;
    return std::string_view(low.digits).substr(0, digits.size()) <= digits;
}

}  // namespace

bool NumberPrefix::push_byte(char byte, SyntaxOptions syntax) {
    if (is_digit(byte)) {
        if (!push_digit(byte, syntax)) return false;
    } else if (part_ == Part::Start && (byte == '-' || (byte == '+' && syntax.python))) {
        negative_ = byte == '-';
        part_ = Part::Sign;
    } else if (byte == '.' && (part_ == Part::Integer || (part_ < Part::Integer && syntax.python))) {
        part_ = Part::Point;
    } else if ((byte == 'e' || byte == 'E') && has_mantissa(syntax) && !rule_->is_fixed_point) {
        part_ = Part::ExponentMarker;
    } else if (part_ == Part::ExponentMarker && (byte == '-' || byte == '+')) {
        negative_exponent_ = byte == '-';
        part_ = Part::ExponentSign;
    } else {
        return false;
    }
    return std::ranges::any_of(find_candidates(), [&](const MagnitudeRange& range) {
        if (part_ == Part::Sign) return true;
        if (rule_->is_fixed_point) return can_complete_fixed_point(range, syntax);
        return part_ < Part::ExponentMarker ? can_complete_mantissa(range, syntax) : can_complete_exponent(range);
    });
}

bool NumberPrefix::push_digit(char digit, SyntaxOptions syntax) {
    if (part_ >= Part::ExponentMarker) {
        part_ = Part::Exponent;
        exponent_ = exponent_ * 10 + (digit - '0');
        return ++exponent_length_ <= max_exponent_digits;
    }
    const int digit_count = integer_length_ + fraction_length_;
    if (digit_count >= max_real_digits && !rule_->is_fixed_point && has_mantissa(syntax)) {
        for (const MagnitudeRange& range : find_candidates()) {
            if (const auto [low, high] = compute_exponent_range(range); low <= high) return false;
        }
    }
    const bool leading_zero = digit == '0' && digits_.empty();
    if (part_ >= Part::Point) {
        part_ = Part::Fraction;
        ++fraction_length_;
        if (rule_->is_fixed_point && fraction_length_ > rule_->decimal_count) {
            return digit == '0' && fraction_length_ <= rule_->decimal_count + max_redundant_zeros;
        }
        if (leading_zero) --order_;
    } else {
        if (part_ == Part::Integer && digits_.empty() && !syntax.python) return false;
        part_ = Part::Integer;
        if (++integer_length_ > max_redundant_zeros && leading_zero) return false;
        if (!leading_zero) ++order_;
    }
    if (!leading_zero) digits_ += digit;
    return true;
}

bool NumberPrefix::is_complete(SyntaxOptions syntax) const {
    if (part_ != Part::Exponent && !has_mantissa(syntax)) return false;
    return std::ranges::any_of(find_candidates(), [this](const MagnitudeRange& range) { return is_within(range); });
}

bool NumberPrefix::has_mantissa(SyntaxOptions syntax) const {
    if (part_ == Part::Point) return syntax.python && integer_length_ > 0;
    return part_ == Part::Integer || part_ == Part::Fraction;
}

std::span<const NumberRule::MagnitudeRange> NumberPrefix::find_candidates() const {
    const std::vector<MagnitudeRange>& ranges = negative_ ? rule_->negative : rule_->positive;
    if (ranges.size() < 2) return ranges;
    const auto is_before = [this](const auto& range) { return range.min.digits < trim_trailing_zeros(digits_); };
    const auto matches = [this](const auto& range) {
        return range.min.digits.compare(0, digits_.size(), digits_) <= 0;
    };
    const auto first = std::ranges::partition_point(ranges, is_before);
    return {first, std::partition_point(first, ranges.end(), matches)};
}

bool NumberPrefix::is_within(const MagnitudeRange& range) const {
    if (rule_->is_fixed_point) {
        const Int128 units = parse_digits(digits_) * compute_last_digit_units();
        return can_extend(units, units, 0, range.min_units, range.max_units, rule_->divisor);
    }
    const auto [low, high] = compute_exponent_range(range);
    const int exponent = negative_exponent_ ? -exponent_ : exponent_;
    return low <= exponent && exponent <= high;
}

bool NumberPrefix::can_complete_fixed_point(const MagnitudeRange& range, SyntaxOptions syntax) const {
    const int available_digits = max_integer_digits - rule_->decimal_count - order_;
    if (available_digits < 0) return false;
    if (part_ == Part::Integer && digits_.empty() && syntax.python) return true;
    if (part_ != Part::Integer && rule_->is_integer()) {
        // 2.0 counts as an integer if a double represents it exactly.
        if (!syntax.lenient || !syntax.python || order_ > std::numeric_limits<double>::digits10) return false;
        if (!has_mantissa(syntax)) return false;
    }
    const Int128 step = compute_last_digit_units();
    const Int128 first = parse_digits(digits_) * step;
    const int max_extra_digits = part_ == Part::Integer && !digits_.empty() ? available_digits : 0;
    return can_extend(first, first + step - 1, max_extra_digits, range.min_units, range.max_units, rule_->divisor);
}

bool NumberPrefix::can_complete_mantissa(const MagnitudeRange& range, SyntaxOptions syntax) const {
    if (digits_.empty()) return (part_ == Part::Integer && syntax.python) || range.min.order <= order_;
    if (range.max.digits.empty()) return false;
    // Only normalized notation (d.ddd) may rely on a later exponent to satisfy the bounds. With a maximum of 100, 500
    // is rejected at its last digit instead of being forced to continue as 500e-1.
    const bool scientific = integer_length_ == 1 && order_ == 1;
    const int max_order = compute_max_order(digits_, range.max);
    if (!scientific && max_order < order_) return false;
    return can_reach(digits_, scientific || part_ == Part::Integer ? max_order : order_, range.min);
}

bool NumberPrefix::can_complete_exponent(const MagnitudeRange& range) const {
    const auto [low, high] = compute_exponent_range(range);
    if (part_ == Part::ExponentMarker) return low <= high;
    return can_extend(exponent_, exponent_, max_exponent_digits - exponent_length_, negative_exponent_ ? -high : low,
                      negative_exponent_ ? -low : high, 1);
}

std::pair<int, int> NumberPrefix::compute_exponent_range(const MagnitudeRange& range) const {
    if (digits_.empty()) return range.min.digits.empty() ? std::pair(-max_exponent, max_exponent) : std::pair(1, 0);
    const int min_order = range.min.order + (trim_trailing_zeros(digits_) < range.min.digits ? 1 : 0);
    return {std::max(min_order - order_, -max_exponent),
            std::min(compute_max_order(digits_, range.max) - order_, max_exponent)};
}

}  // namespace runnel::grammar
