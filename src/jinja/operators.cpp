#include "jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/budget.h"
#include "jinja/builtins.h"
#include "jinja/formatting.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

/// Returns whether both operands are integers. Throws Error, naming `symbol`, unless both are numbers.
bool are_integral_operands(std::string_view symbol, const Value& left, const Value& right) {
    if (!left.is_number() || !right.is_number()) {
        throw_error("'{}' cannot be applied to {} and {}", symbol, left.describe(), right.describe());
    }
    return left.is_integral() && right.is_integral();
}

void check_overflow(bool overflowed) {
    if (overflowed) throw_error("integers beyond 64 bits are not supported");
}

void check_divisor(const Value& divisor) {
    if (divisor.get_number() == 0) throw_error("division by zero");
}

Value subtract(const Value& left, const Value& right) {
    if (!are_integral_operands("-", left, right)) return left.get_number() - right.get_number();
    int64_t difference = 0;
    check_overflow(__builtin_sub_overflow(left.get_integer(), right.get_integer(), &difference));
    return difference;
}

Value multiply(const Value& left, const Value& right) {
    if (left.is_integral() && (right.is_string() || right.is_sequence())) return multiply(right, left);
    if (left.is_string()) return repeat(left.get_text(), right.get_integer());
    if (left.is_sequence()) {
        const Items& items = left.get_items();
        const size_t repeat_count = std::clamp<int64_t>(right.get_integer(), 0, items.empty() ? 0 : max_items + 1);
        check_item_count(repeat_count * items.size());
        Items repeated;
        for (size_t i = 0; i < repeat_count; ++i) repeated.append_range(items);
        return Value::make_sequence(std::move(repeated), left.get_sequence_type());
    }
    if (!are_integral_operands("*", left, right)) return left.get_number() * right.get_number();
    int64_t product = 0;
    check_overflow(__builtin_mul_overflow(left.get_integer(), right.get_integer(), &product));
    return product;
}

Value divide(const Value& left, const Value& right) {
    are_integral_operands("/", left, right);
    check_divisor(right);
    return left.get_number() / right.get_number();
}

/// The result has the sign of the divisor.
Value modulo(const Value& left, const Value& right) {
    if (left.is_string()) return format_percent(left.get_text(), right);
    const bool is_integral = are_integral_operands("%", left, right);
    check_divisor(right);
    if (is_integral) {
        const int64_t divisor = right.get_integer(), remainder = divisor == -1 ? 0 : left.get_integer() % divisor;
        return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
    }
    const double divisor = right.get_number(), remainder = std::fmod(left.get_number(), divisor);
    if (remainder == 0) return std::copysign(0.0, divisor);
    return (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

Value floor_divide(const Value& left, const Value& right) {
    const bool is_integral = are_integral_operands("//", left, right);
    const Value remainder = modulo(left, right);
    if (!is_integral) return std::round((left.get_number() - remainder.get_number()) / right.get_number());
    if (right.get_integer() == -1) return negate(left);
    const bool is_rounded_up = remainder.get_integer() != 0 && (left.get_integer() < 0) != (right.get_integer() < 0);
    return left.get_integer() / right.get_integer() - (is_rounded_up ? 1 : 0);
}

Value power(const Value& left, const Value& right) {
    if (!are_integral_operands("**", left, right) || right.get_integer() < 0) {
        if (right.get_number() < 0) check_divisor(left);
        return std::pow(left.get_number(), right.get_number());
    }
    if (right.get_integer() == 0) return 1;
    const Value root = power(left, right.get_integer() / 2), square = multiply(root, root);
    return right.get_integer() % 2 == 0 ? square : multiply(square, left);
}

bool contains(const Value& container, const Value& item) {
    if (container.is_string()) return container.get_text().find(item.get_text().view()) != Text::npos;
    if (container.is_mapping()) return container.find(item) != nullptr;
    const Value sequence = to_sequence(container);
    return std::ranges::any_of(sequence.get_items(), [&](const Value& other) { return is_equal(item, other); });
}

/// Converts a negative `index`, which counts from the end, to an index from the start of `size` elements.
int64_t normalize_index(int64_t index, size_t size) {
    return index < 0 ? index + static_cast<int64_t>(size) : index;
}

/// Returns the method or attribute `name` of `value`, or undefined. Does not look up mapping items.
Value lookup_attribute(const Value& value, const Text& name) {
    if (value.is_object()) return value.get_object().get_attribute(value, name);
    if (value.is_sequence() && value.get_sequence_type() == SequenceType::group) {
        if (name.view() == "grouper") return get_item(value, 0);
        if (name.view() == "list") return get_item(value, 1);
    }
    const Builtin method = find_method(value, name.view());
    return method ? bind_function(method, value) : Value::make_undefined(name);
}

}  // namespace

BinaryOperator find_operator(std::string_view symbol) {
    using V = const Value&;
    static constexpr NamedFunction<BinaryOperator> operators[] = {
        {"+", add},
        {"-", subtract},
        {"*", multiply},
        {"/", divide},
        {"//", floor_divide},
        {"%", modulo},
        {"**", power},
        {"~", [](V a, V b) -> Value { return to_text(a) + to_text(b); }},
        {"==", [](V a, V b) -> Value { return is_equal(a, b); }},
        {"!=", [](V a, V b) -> Value { return !is_equal(a, b); }},
        {"<", [](V a, V b) -> Value { return is_less(a, b); }},
        {">", [](V a, V b) -> Value { return is_less(b, a); }},
        {"<=", [](V a, V b) -> Value { return is_less(a, b) || is_equal(a, b); }},
        {">=", [](V a, V b) -> Value { return is_less(b, a) || is_equal(a, b); }},
        {"in", [](V a, V b) -> Value { return contains(b, a); }},
        {"not in", [](V a, V b) -> Value { return !contains(b, a); }},
    };
    return find_function(operators, symbol);
}

Value add(const Value& left, const Value& right) {
    if (left.is_string() && right.is_string()) {
        if (!left.is_markup() && !right.is_markup()) return left.get_text() + right.get_text();
        return Value::make_markup(to_markup(left).get_text() + to_markup(right).get_text());
    }
    if (left.is_sequence() && right.is_sequence() && left.get_sequence_type() == right.get_sequence_type()) {
        Items concatenated;
        concatenated.reserve(left.get_items().size() + right.get_items().size());
        for (const Value* operand : {&left, &right}) concatenated.append_range(operand->get_items());
        return Value::make_sequence(std::move(concatenated), left.get_sequence_type());
    }
    if (!are_integral_operands("+", left, right)) return left.get_number() + right.get_number();
    int64_t sum = 0;
    check_overflow(__builtin_add_overflow(left.get_integer(), right.get_integer(), &sum));
    return sum;
}

Value negate(const Value& value) {
    return value.is_integral() ? subtract(0, value) : Value(-value.get_number());
}

bool is_less(const Value& left, const Value& right) {
    Budget::charge_steps(1);
    if (left.is_string() && right.is_string()) {
        Budget::charge_scan(std::min(left.get_text().size(), right.get_text().size()));
        return left.get_text().view() < right.get_text().view();
    }
    if (left.is_sequence() && right.is_sequence()) {
        const Items &a = left.get_items(), &b = right.get_items();
        const auto [it_a, it_b] = std::ranges::mismatch(a, b, is_equal);
        return it_b != b.end() && (it_a == a.end() || is_less(*it_a, *it_b));
    }
    return are_integral_operands("<", left, right) ? left.get_integer() < right.get_integer()
                                                   : left.get_number() < right.get_number();
}

Value get_attribute(const Value& value, const Text& name) {
    if (value.is_undefined())
        throw_error("cannot read '{}' from {}", utf8::truncate(name.view(), 80), value.describe());
    Value attribute = lookup_attribute(value, name);
    const Value* item = attribute.is_undefined() && value.is_mapping() ? value.find(name) : nullptr;
    if (item) return *item;
    return attribute;
}

Value get_item(const Value& value, const Value& key) {
    if (value.is_undefined())
        throw_error("cannot read {} from {}", utf8::truncate(to_repr(key).view(), 80), value.describe());
    if (value.is_mapping()) {
        if (const Value* item = value.find(key)) return *item;
    } else if (key.is_integral() && (value.is_sequence() || value.is_string())) {
        const size_t size = get_length(value);
        const int64_t index = normalize_index(key.get_integer(), size);
        if (index >= 0 && std::cmp_less(index, size)) {
            return value.is_string() ? get_slice(value, index, index + 1, nullptr) : value.get_items()[index];
        }
    }
    return key.is_string() ? lookup_attribute(value, key.get_text()) : Value();
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
    if (!value.is_string() && !value.is_sequence()) value.throw_type_error("a string or list to slice");
    const auto size = static_cast<int64_t>(get_length(value));
    const int64_t stride = step.is_none() ? 1 : std::clamp(step.get_integer(), -size - 1, size + 1);
    if (stride == 0) throw_error("the step of a slice cannot be zero");
    const int64_t min_index = stride > 0 ? 0 : -1, max_index = min_index + size;
    const auto clamp_index = [&](const Value& index, int64_t fallback) {
        if (index.is_none()) return fallback;
        return std::clamp(normalize_index(index.get_integer(), size), min_index, max_index);
    };
    const int64_t first = clamp_index(start, stride > 0 ? min_index : max_index),
                  end = clamp_index(stop, stride > 0 ? max_index : min_index);

    if (value.is_string() && stride == 1) {
        const Text rest = value.get_text().substr(find_byte_offset(value.get_text().view(), first));
        return rest.substr(0, find_byte_offset(rest.view(), std::max<int64_t>(end - first, 0)));
    }
    const Value sequence = to_sequence(value);
    Items selected;
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) selected.push_back(sequence.get_items()[i]);
    return value.is_string() ? Value(join(selected, {}))
                             : Value::make_sequence(std::move(selected), value.get_sequence_type());
}

size_t get_length(const Value& value) {
    if (value.is_string()) return count_characters(value.get_text().view());
    if (value.is_mapping()) return value.get_entries().size();
    return to_sequence(value).get_items().size();
}

bool is_iterable(const Value& value) {
    return value.is_sequence() || value.is_mapping() || value.is_string() || value.is_undefined();
}

Value to_sequence(const Value& value) {
    if (value.is_sequence()) return value;
    if (value.is_string()) return Value::make_sequence(split_characters(value.get_text()));
    if (value.is_mapping()) return make_dict_view(value, SequenceType::dict_keys);
    if (!value.is_undefined()) value.throw_type_error("a list, mapping or string");
    return Value::make_sequence({});
}

}  // namespace runnel::jinja
