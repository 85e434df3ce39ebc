#include "jinja/printing.h"

#include <algorithm>
#include <cmath>
#include <format>

#include "base/error.h"
#include "base/format.h"
#include "jinja/budget.h"
#include "jinja/operators.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

Text format_number(const Value& value) {
    if (value.is_integral()) return Text(std::to_string(value.get_integer()));
    if (!value.get_digits().empty()) return value.get_digits();
    if (std::isnan(value.get_number())) return "nan";
    std::string text = format_float(value.get_number());
    if (text.find_first_not_of("-0123456789") == std::string::npos) text += ".0";
    return Text(text);
}

/// If `code_point` is in `code_points`, sets `out` to a backslash and the matching element of `letters`.
bool write_short_escape(char32_t code_point, std::u32string_view code_points, std::string_view letters,
                        std::string& out) {
    const size_t index = code_points.find(code_point);
    if (index == Text::npos) return false;
    out = {'\\', letters[index]};
    return true;
}

Text quote_python_string(const Text& text) {
    const bool uses_double_quotes = text.find("'") != Text::npos && text.find("\"") == Text::npos;
    const Text quote = uses_double_quotes ? "\"" : "'";
    const auto escape = [uses_double_quotes](uint32_t c, std::string& out) {
        if (write_short_escape(c, uses_double_quotes ? U"\\\n\r\t" : U"\\\n\r\t'", "\\nrt'", out)) return true;
        if (is_printable(c)) return false;
        out = c < 0x100     ? std::format("\\x{:02x}", c)
              : c < 0x10000 ? std::format("\\u{:04x}", c)
                            : std::format("\\U{:08x}", c);
        return true;
    };
    return quote + transform_characters(text, escape) + quote;
}

void write_repr(Text& out, const Value& value);

void write_sequence_repr(Text& out, const Value& value) {
    constexpr const char* brackets[][2] = {
        {"[", "]"}, {"(", ")"}, {"[", "]"}, {"dict_keys([", "])"}, {"dict_values([", "])"}, {"dict_items([", "])"},
        {"(", ")"}};
    const auto& [open, close] = brackets[static_cast<int>(value.get_sequence_type())];
    out.write(open);
    for (const Value& item : value.get_items()) {
        if (&item != value.get_items().data()) out.write(", ");
        write_repr(out, item);
    }
    if (value.get_sequence_type() == SequenceType::tuple && value.get_items().size() == 1) out.write(",");
    out.write(close);
}

void write_repr(Text& out, const Value& value) {
    if (value.is_sequence()) {
        write_sequence_repr(out, value);
    } else if (value.is_mapping()) {
        out.write("{");
        for (const auto& entry : value.get_entries()) {
            if (&entry != value.get_entries().data()) out.write(", ");
            write_repr(out, entry.first);
            out.write(": ");
            write_repr(out, entry.second);
        }
        out.write("}");
    } else if (value.is_string()) {
        out.append(quote_python_string(value.get_text()));
    } else if (value.get_kind() == Value::Kind::boolean) {
        out.write(value.is_truthy() ? "True" : "False");
    } else if (value.is_number()) {
        out.append(format_number(value));
    } else if (value.is_object()) {
        out.write(std::format("<{}>", value.get_object().get_type_name()));
    } else {
        out.write(value.is_none() ? "None" : "Undefined");
    }
}

class JsonWriter {
public:
    explicit JsonWriter(const JsonOptions& options) : options_(options) {}

    const Text& get_text() const { return out_; }

    void write(const Value& value, int level) {
        if (value.is_string()) {
            write_string(value.get_text());
        } else if (value.is_sequence()) {
            write_container("[]", value.get_items(), level, [&](const Value& item) { write(item, level + 1); });
        } else if (value.is_mapping()) {
            write_mapping(value.get_entries(), level);
        } else {
            out_.append(format_scalar(value));
        }
    }

private:
    static Text format_scalar(const Value& value) {
        if (value.is_none()) return "null";
        if (value.get_kind() == Value::Kind::boolean) return value.is_truthy() ? "true" : "false";
        if (!value.is_number()) value.throw_type_error("a JSON-serializable value");
        if (std::isnan(value.get_number())) return "NaN";
        if (std::isinf(value.get_number())) return value.get_number() > 0 ? "Infinity" : "-Infinity";
        return format_number(value);
    }

    void write_string(const Text& text) {
        out_.write("\"");
        out_.append(transform_characters(text, [this](uint32_t c, std::string& out) {
            if (c >= 0x20 && c != '"' && c != '\\' && (c < 0x7F || !options_.ensure_ascii)) return false;
            if (write_short_escape(c, U"\"\\\n\r\t\b\f", "\"\\nrtbf", out)) return true;
            out = c < 0x10000 ? std::format("\\u{:04x}", c)
                              : std::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (c >> 10), 0xDC00 + (c & 0x3FF));
            return true;
        }));
        out_.write("\"");
    }

    void write_mapping(Entries entries, int level) {
        if (options_.sort_keys) std::ranges::stable_sort(entries, is_less, &Entries::value_type::first);
        write_container("{}", entries, level, [&](const auto& entry) {
            write_string(entry.first.is_string() ? entry.first.get_text() : format_scalar(entry.first));
            out_.append(options_.key_separator);
            write(entry.second, level + 1);
        });
    }

    void write_container(std::string_view brackets, const auto& elements, int level, const auto& write_element) {
        out_.write(brackets.substr(0, 1));
        for (const auto& element : elements) {
            if (&element != elements.data()) out_.append(options_.item_separator);
            write_newline(level + 1);
            write_element(element);
        }
        if (!elements.empty()) write_newline(level);
        out_.write(brackets.substr(1));
    }

    void write_newline(int level) {
        if (!options_.indent) return;
        out_.write("\n");
        out_.append(repeat(*options_.indent, level));
    }

    const JsonOptions& options_;
    Text out_;
};

}  // namespace

Text to_text(const Value& value) {
    if (value.is_string()) return value.get_text();
    return value.is_undefined() ? Text() : to_repr(value);
}

Text to_repr(const Value& value) {
    Text out;
    write_repr(out, value);
    return out;
}

Text to_json(const Value& value, const JsonOptions& options) {
    JsonWriter writer(options);
    writer.write(value, 0);
    return writer.get_text();
}

Text join(const Items& items, const Text& separator) {
    Budget::charge_steps(items.size());
    Text out;
    for (const Value& item : items) {
        if (&item != items.data()) out.append(separator);
        out.append(to_text(item));
    }
    return out;
}

}  // namespace runnel::jinja
