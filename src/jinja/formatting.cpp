#include "jinja/formatting.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/budget.h"
#include "jinja/builtins.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

/// The format specification of one field, for both `%` and `{}` patterns.
struct FormatSpec {
    Text fill = " ";
    char align = 0;  ///< '<', '>', '^', or '=' to pad after the sign
    char sign = '-';
    bool groups_thousands = false;
    int width = 0;
    int precision = -1;
    char type = 0;
};

/// Consumes and returns the first character of `rest` if it is in `characters`; otherwise returns 0.
char consume_one_of(std::string_view& rest, std::string_view characters) {
    if (rest.empty() || !characters.contains(rest[0])) return 0;
    const char character = rest[0];
    rest.remove_prefix(1);
    return character;
}

int consume_integer(std::string_view& rest) {
    constexpr int max_value = 9999;
    int value = 0;
    while (const char digit = consume_one_of(rest, "0123456789")) {
        value = 10 * value + (digit - '0');
        if (value > max_value) throw_error("a width, precision or index in a format exceeds {}", max_value);
    }
    return value;
}

std::string format_magnitude(const Value& value, const FormatSpec& spec) {
    if (std::string_view("dxXob").contains(spec.type)) {
        const auto bits = static_cast<uint64_t>(value.get_integer());
        const uint64_t magnitude = value.get_integer() < 0 ? 0 - bits : bits;
        return std::vformat(std::format("{{:{}}}", spec.type), std::make_format_args(magnitude));
    }
    const double magnitude = std::fabs(value.get_number());
    if (spec.type == 0 && spec.precision < 0) return std::string(to_repr(magnitude).view());
    const int precision = spec.precision < 0 ? 6 : spec.precision;
    Budget::charge_steps(precision);
    if (spec.type == '%') return std::format("{:.{}f}%", 100 * magnitude, precision);
    return std::vformat(std::format("{{:.{}{}}}", precision, spec.type ? spec.type : 'g'),
                        std::make_format_args(magnitude));
}

Text align_field(const Text& text, const FormatSpec& spec, char default_align) {
    const char align = spec.align ? spec.align : default_align;
    if (align != '^') return pad(text, spec.width, align == '<' ? Side::right : Side::left, spec.fill);
    const auto size = static_cast<int64_t>(count_characters(text.view()));
    return pad(repeat(spec.fill, (spec.width - size) / 2) + text, spec.width, Side::right, spec.fill);
}

Text format_field(const Value& value, FormatSpec spec) {
    if (spec.type == 's' || (spec.type == 0 && (!value.is_number() || value.get_kind() == Value::Kind::boolean))) {
        Text text = to_text(value);
        if (spec.precision >= 0) text = text.substr(0, find_byte_offset(text.view(), spec.precision));
        return align_field(text, spec, '<');
    }
    if (spec.type == 0 && value.is_integral()) spec.type = 'd';
    std::string digits = format_magnitude(value, spec);
    if (std::string_view("dxXo").contains(spec.type) && spec.precision > std::ssize(digits))
        digits = pad(Text(digits), spec.precision, Side::left, "0").view();
    if (spec.groups_thousands) {
        size_t offset = std::min(digits.find_first_not_of("0123456789"), digits.size());
        while (offset > 3) digits.insert(offset -= 3, ",");
    }
    const Text sign(std::signbit(value.get_number()) ? "-" : std::string(spec.sign == '-' ? 0 : 1, spec.sign));
    if (spec.align != '=') return align_field(sign + Text(digits), spec, '>');
    return sign + pad(Text(digits), spec.width - static_cast<int>(sign.size()), Side::left, spec.fill);
}

/// Consumes the flags, width, precision and type that follow a '%' and its optional key.
FormatSpec consume_percent_spec(std::string_view& rest) {
    FormatSpec spec{.align = '>'};
    bool has_zero_flag = false;
    while (const char flag = consume_one_of(rest, "-+ 0")) {
        if (flag == '-') spec.align = '<';
        if (flag == '+' || (flag == ' ' && spec.sign != '+')) spec.sign = flag;
        has_zero_flag |= flag == '0';
    }
    spec.width = consume_integer(rest);
    if (consume_one_of(rest, ".")) spec.precision = consume_integer(rest);
    spec.type = consume_one_of(rest, "srdixXofFeEgG");
    if (spec.type == 0) throw_error("the format '%{}' is not supported", utf8::truncate(rest, 1));
    if (has_zero_flag && spec.align != '<' && spec.type != 's' && spec.type != 'r') {
        spec.fill = "0";
        spec.align = '=';
    }
    return spec;
}

Text format_percent_field(Value value, FormatSpec spec) {
    if (spec.type == 'r') {
        value = to_repr(value);
        spec.type = 's';
    } else if (spec.type == 'd' || spec.type == 'i') {
        value = truncate_to_integer(value);
        spec.type = 'd';
    }
    return format_field(value, spec);
}

FormatSpec parse_brace_spec(const Text& specification) {
    FormatSpec spec;
    std::string_view rest = specification.view();
    const size_t fill_size = find_byte_offset(rest, 1);
    if (rest.find_first_of("<>^=", fill_size) == fill_size) {
        spec.fill = specification.substr(0, fill_size);
        rest.remove_prefix(fill_size);
    }
    spec.align = consume_one_of(rest, "<>^=");
    if (const char sign = consume_one_of(rest, "+- ")) spec.sign = sign;
    if (consume_one_of(rest, "0")) {
        spec.fill = "0";
        if (spec.align == 0) spec.align = '=';
    }
    spec.width = consume_integer(rest);
    spec.groups_thousands = consume_one_of(rest, ",") != 0;
    if (consume_one_of(rest, ".")) spec.precision = consume_integer(rest);
    spec.type = consume_one_of(rest, "sdxXobfFeEgG%");
    if (!rest.empty()) throw_error("the format ':{}' is not supported", utf8::truncate(specification.view(), 40));
    return spec;
}

/// `field` is the text between the braces. `next_index` is the argument index of the next unnamed field.
Text format_brace_field(const Text& field, const Arguments& arguments, size_t& next_index) {
    const size_t colon = std::min(field.find(":"), field.size());
    const std::string_view head = field.view().substr(0, colon);
    const size_t conversion_begin = std::min(head.find('!'), head.size());
    std::string_view name = head.substr(0, conversion_begin);

    const Value* value = nullptr;
    if (name.empty() || is_digit(name[0])) {
        const size_t index = name.empty() ? next_index++ : consume_integer(name);
        if (name.empty() && index < arguments.positional.size()) value = &arguments.positional[index];
    } else {
        value = find_entry(arguments.keywords, Text(name));
    }
    if (value == nullptr) throw_error("the format field '{{{}}}' has no argument", utf8::truncate(field.view(), 40));
    const std::string_view conversion = head.substr(conversion_begin);
    const Value converted = conversion.empty() ? *value : conversion == "!r" ? to_repr(*value) : to_text(*value);
    return format_field(converted, parse_brace_spec(field.substr(colon + 1)));
}

}  // namespace

Text format_percent(const Text& pattern, const Value& values) {
    const bool is_tuple = values.is_sequence() && values.get_sequence_type() == SequenceType::tuple;
    const Items positional = is_tuple ? values.get_items() : Items{values};
    Budget::charge_steps(positional.size());
    size_t next_index = 0, copied_end = 0;
    Text out;
    for (size_t offset = pattern.find("%"); offset != Text::npos; offset = pattern.find("%", copied_end)) {
        out.append(pattern.substr(copied_end, offset - copied_end));
        std::string_view rest = pattern.view().substr(offset + 1);
        if (consume_one_of(rest, "%")) {
            out.append(pattern.substr(offset, 1));
        } else if (const size_t close = rest.starts_with('(') ? rest.find(')') : Text::npos; close != Text::npos) {
            const std::string_view key = rest.substr(1, close - 1);
            const Value* value = values.find(Text(key));
            if (value == nullptr) throw_error("the format key '{}' has no value", utf8::truncate(key, 40));
            rest.remove_prefix(close + 1);
            out.append(format_percent_field(*value, consume_percent_spec(rest)));
        } else {
            if (next_index == positional.size()) throw_error("the format has more fields than values");
            out.append(format_percent_field(positional[next_index++], consume_percent_spec(rest)));
        }
        copied_end = pattern.size() - rest.size();
        Budget::charge_scan(16 * (copied_end - offset));
    }
    if (next_index < positional.size() && !values.is_mapping()) throw_error("the format has fewer fields than values");
    return out + pattern.substr(copied_end);
}

Text format_braces(const Text& pattern, const Arguments& arguments) {
    const std::string_view bytes = pattern.view();
    Budget::charge_steps(bytes.size() / 4);
    size_t next_index = 0, copied_end = 0;
    Text out;
    for (size_t offset = bytes.find_first_of("{}"); offset != Text::npos;
         offset = bytes.find_first_of("{}", copied_end)) {
        out.append(pattern.substr(copied_end, offset - copied_end));
        if (offset + 1 < bytes.size() && bytes[offset + 1] == bytes[offset]) {
            out.append(pattern.substr(offset, 1));
            copied_end = offset + 2;
            continue;
        }
        const size_t close = bytes.find('}', offset);
        if (close == offset || close == Text::npos) throw_error("the format has a single '{}'", bytes[offset]);
        out.append(format_brace_field(pattern.substr(offset + 1, close - offset - 1), arguments, next_index));
        copied_end = close + 1;
    }
    return out + pattern.substr(copied_end);
}

}  // namespace runnel::jinja
