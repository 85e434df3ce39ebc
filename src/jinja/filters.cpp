// Filters on strings and numbers. Filters on sequences are in sequence_filters.cpp.

#include <charconv>
#include <cmath>
#include <format>

#include "base/error.h"
#include "jinja/budget.h"
#include "jinja/builtins.h"
#include "jinja/formatting.h"
#include "jinja/operators.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

Text capitalize_words(const Text& text) {
    return to_title(text, [](char32_t c) { return is_space(c) || std::u32string_view(U"-({[<").contains(c); });
}

/// Returns `width` if it is a string, otherwise `width` spaces.
Text make_indent(const Value& width) {
    return width.is_string() ? width.get_text() : repeat(" ", width.get_integer());
}

Value filter_default(const Value& self, const Arguments& arguments) {
    const auto [default_value, boolean] = arguments.bind({{"default_value", ""}, {"boolean", false}});
    return self.is_undefined() || (boolean.is_truthy() && !self.is_truthy()) ? default_value : self;
}

Value filter_tojson(const Value& self, const Arguments& arguments) {
    const auto [ensure_ascii, indent, separators, sort_keys] =
        arguments.bind({{"ensure_ascii", false}, {"indent", nullptr}, {"separators", nullptr}, {"sort_keys", false}});
    JsonOptions options{.ensure_ascii = ensure_ascii.is_truthy(), .sort_keys = sort_keys.is_truthy()};
    if (!indent.is_none()) {
        options.indent = make_indent(indent);
        options.item_separator = ",";
    }
    if (!separators.is_none()) {
        if (separators.get_items().size() != 2) separators.throw_type_error("two separators");
        options.item_separator = separators.get_items()[0].get_text();
        options.key_separator = separators.get_items()[1].get_text();
    }
    return to_json(self, options);
}

Value filter_trim(const Value& self, const Arguments& arguments) {
    return strip(to_text(self), Side::both, arguments.bind({{"chars", nullptr}})[0]);
}

Value filter_replace(const Value& self, const Arguments& arguments) {
    const auto [needle, replacement, count] = arguments.bind({{"old"}, {"new"}, {"count", nullptr}});
    return replace(to_text(self), to_text(needle), to_text(replacement), count.is_none() ? -1 : count.get_integer());
}

Value filter_center(const Value& self, const Arguments& arguments) {
    return pad(to_text(self), arguments.bind({{"width", 80}})[0].get_integer(), Side::both);
}

Value filter_indent(const Value& self, const Arguments& arguments) {
    const auto [width, first, blank] = arguments.bind({{"width", 4}, {"first", false}, {"blank", false}});
    const Text prefix = make_indent(width);
    const Items lines = split_lines(self.get_text() + "\n", false);
    Text out = first.is_truthy() ? prefix : Text();
    for (const Value& line : lines) {
        if (&line != lines.data()) {
            out.write("\n");
            if (blank.is_truthy() || line.is_truthy()) out.append(prefix);
        }
        out.append(line.get_text());
    }
    return out;
}

Value filter_truncate(const Value& self, const Arguments& arguments) {
    const auto [max_length, kill_words, end, leeway] =
        arguments.bind({{"length", 255}, {"killwords", false}, {"end", "..."}, {"leeway", nullptr}});
    if (is_less(max_length, get_length(end))) throw_error("truncate's length is shorter than its end");
    if (!is_less(add(max_length, leeway.is_none() ? 5 : leeway), get_length(self))) return self;
    const Text head = get_slice(self, nullptr, max_length.get_integer() - get_length(end), nullptr).get_text();
    return (kill_words.is_truthy() ? head : head.substr(0, find_last(head.view(), " "))) + end.get_text();
}

Value filter_format(const Value& self, const Arguments& arguments) {
    const auto& [positional, keywords] = arguments;
    if (keywords.empty()) return format_percent(to_text(self), Value::make_sequence(positional, SequenceType::tuple));
    if (!positional.empty()) throw_error("format takes positional or named arguments, not both");
    return format_percent(to_text(self), Value::make_mapping(keywords));
}

Value count_words(const Value& self) {
    int64_t word_count = 0;
    bool is_in_word = false;
    transform_characters(to_text(self), [&](char32_t c, std::string& /*out*/) {
        const bool was_in_word = std::exchange(is_in_word, is_letter(c) || is_digit(c) || c == '_');
        if (is_in_word && !was_in_word) ++word_count;
        return false;
    });
    return word_count;
}

/// Parses all of `text` as a number, or returns nullopt. `base` applies only to integers.
template <typename Number, typename... Base>
std::optional<Number> parse_number(const Text& text, Base... base) {
    const Text stripped = replace(strip(text), "_", {});
    const std::string_view digits = stripped.view().substr(stripped.view().starts_with('+') ? 1 : 0);
    Number number{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base...);
    return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> to_float(const Value& value) {
    if (value.is_number() || value.is_undefined()) return value.get_number();
    return value.is_string() ? parse_number<double>(value.get_text()) : std::nullopt;
}

Value filter_float(const Value& self, const Arguments& arguments) {
    const auto [default_value] = arguments.bind({{"default", 0.0}});
    const std::optional<double> number = to_float(self);
    return number ? *number : default_value;
}

Value filter_int(const Value& self, const Arguments& arguments) {
    const auto [default_value, base] = arguments.bind({{"default", 0}, {"base", 10}});
    if (self.is_integral()) return self.get_integer();
    if (const int64_t radix = self.is_string() ? base.get_integer() : 0; radix >= 2 && radix <= 36) {
        const char* prefix = radix == 16 ? "0x" : radix == 8 ? "0o" : radix == 2 ? "0b" : "";
        Text text = to_lower(self.get_text());
        if (text.find(prefix) == text.view().find_first_not_of(" \t\r\n+-")) text = replace(text, prefix, {}, 1);
        if (const auto number = parse_number<int64_t>(text, static_cast<int>(radix))) return *number;
    }
    const std::optional<double> number = to_float(self);
    return number && std::isfinite(*number) ? truncate_to_integer(*number) : default_value;
}

Value filter_round(const Value& self, const Arguments& arguments) {
    const auto [precision, method] = arguments.bind({{"precision", 0}, {"method", "common"}});
    const std::string_view method_name = method.get_text().view();
    const int64_t decimals = precision.get_integer();
    const double number = self.get_number(), scale = std::pow(10.0, static_cast<double>(decimals));
    if (method_name == "ceil") return std::ceil(number * scale) / scale + 0.0;  // + 0.0 removes -0.0, as in Python
    if (method_name == "floor") return std::floor(number * scale) / scale + 0.0;
    if (method_name != "common") throw_error("round's method must be common, ceil or floor");
    if (decimals < 0) {
        const double unit = std::pow(10.0, -static_cast<double>(decimals));
        const double rounded = std::nearbyint(number / unit) * unit;
        return self.is_integral() ? Value(truncate_to_integer(rounded)) : Value(rounded);
    }
    if (self.is_integral() || decimals > 330) return self;
    // Formatting rounds the exact value, as Python does; scaling first would round twice.
    Budget::charge_steps(decimals);
    return *parse_number<double>(Text(std::format("{:.{}f}", number, decimals)));
}

Value filter_abs(const Value& self) {
    return std::signbit(self.get_number()) ? negate(self) : add(self, 0);
}

Value filter_attr(const Value& self, const Arguments& arguments) {
    const Text name = arguments.bind_single().get_text();
    if (self.is_mapping() && !find_method(self, name.view())) return Value::make_undefined(name);
    return get_attribute(self, name);
}

Value filter_string(const Value& self) {
    return self.is_string() ? self : to_text(self);
}

Value filter_safe(const Value& self) {
    return Value::make_markup(to_text(self));
}

Value filter_forceescape(const Value& self) {
    return to_markup(to_text(self));
}

}  // namespace

Builtin find_filter(std::string_view name) {
    static constexpr NamedFunction<Builtin> filters[] = {
        {"abs", call_without_arguments<filter_abs>},
        {"attr", filter_attr},
        {"capitalize", call_on_text<capitalize>},
        {"center", filter_center},
        {"d", filter_default},
        {"default", filter_default},
        {"e", call_without_arguments<to_markup>},
        {"escape", call_without_arguments<to_markup>},
        {"float", filter_float},
        {"forceescape", call_without_arguments<filter_forceescape>},
        {"format", filter_format},
        {"indent", filter_indent},
        {"int", filter_int},
        {"lower", call_on_text<to_lower>},
        {"replace", filter_replace},
        {"round", filter_round},
        {"safe", call_without_arguments<filter_safe>},
        {"string", call_without_arguments<filter_string>},
        {"title", call_on_text<capitalize_words>},
        {"tojson", filter_tojson},
        {"trim", filter_trim},
        {"truncate", filter_truncate},
        {"upper", call_on_text<to_upper>},
        {"wordcount", call_without_arguments<count_words>},
    };
    const Builtin filter = find_function(filters, name);
    return filter ? filter : find_sequence_filter(name);
}

}  // namespace runnel::jinja
