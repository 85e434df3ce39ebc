#include "chat/call_literals.h"

#include <algorithm>
#include <charconv>
#include <format>
#include <map>

#include "base/utf8.h"
#include "grammar/lexical.h"

namespace runnel::call_literals {
namespace {

struct NumericEscape {
    char32_t code = 0;
    size_t size = 0;  ///< bytes after the backslash
};

/// `text` is the non-empty input after a backslash.
std::optional<NumericEscape> parse_numeric_escape(std::string_view text) {
    const size_t hex_digit_count = grammar::count_hex_escape_digits(text[0], true);
    const unsigned base = hex_digit_count > 0 ? 16 : 8;
    const size_t max_size = hex_digit_count > 0 ? 1 + hex_digit_count : 3;
    NumericEscape escape{0, hex_digit_count > 0 ? 1U : 0U};
    for (; escape.size < std::min(max_size, text.size()); ++escape.size) {
        const std::optional<unsigned> digit = grammar::parse_digit(text[escape.size], base);
        if (!digit) break;
        escape.code = escape.code * base + *digit;
    }
    const bool is_complete = hex_digit_count > 0 ? escape.size == max_size : escape.size > 0;
    return is_complete && escape.code <= grammar::max_code_point ? std::optional(escape) : std::nullopt;
}

/// Combines a surrogate pair into one escape. A lone surrogate has no UTF-8 encoding and becomes U+FFFD.
NumericEscape resolve_surrogates(NumericEscape escape, std::string_view rest) {
    if (escape.code < grammar::first_high_surrogate || escape.code > grammar::last_surrogate) return escape;
    if (escape.code < grammar::first_low_surrogate && rest.starts_with("\\u")) {
        const std::optional<NumericEscape> low = parse_numeric_escape(rest.substr(1));
        if (low && low->code >= grammar::first_low_surrogate && low->code <= grammar::last_surrogate) {
            return {grammar::join_surrogates(escape.code, low->code), escape.size + 1 + low->size};
        }
    }
    return {utf8::replacement_character, escape.size};
}

std::string_view consume_digits(std::string_view& text) {
    const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
    text.remove_prefix(digits.size());
    return digits;
}

/// Removes the first byte of `text` if it is one of `choices`, and returns it.
std::optional<char> consume_one_of(std::string_view& text, std::string_view choices) {
    if (text.empty() || !choices.contains(text[0])) return std::nullopt;
    const char first = text[0];
    text.remove_prefix(1);
    return first;
}

/// `json` is a number literal; `integer` and `exponent` are the digits of its integer part and of its exponent.
bool overflows_double(std::string_view json, std::string_view integer, std::string_view exponent, int exponent_sign) {
    double value = 0;
    if (std::from_chars(json.data(), json.data() + json.size(), value).ec == std::errc()) return false;
    // from_chars reports the same error for underflow, which is harmless.
    if (exponent_sign > 0) return !integer.empty() || !exponent.empty();
    size_t magnitude = 0;
    const std::errc error = std::from_chars(exponent.data(), exponent.data() + exponent.size(), magnitude).ec;
    return error == std::errc() && integer.size() > magnitude;
}

std::optional<std::string> number_to_json(std::string_view word) {
    std::string json = consume_one_of(word, "+-") == '-' ? "-" : "";
    std::string_view integer = consume_digits(word);
    const bool has_point = consume_one_of(word, ".").has_value();
    const std::string_view fraction = consume_digits(word);
    if (integer.empty() && fraction.empty()) return std::nullopt;
    integer.remove_prefix(std::min(integer.find_first_not_of('0'), integer.size()));
    json += integer.empty() ? "0" : integer;
    if (has_point) json.append(".").append(fraction.empty() ? "0" : fraction);

    std::string_view exponent;
    int exponent_sign = 1;
    if (consume_one_of(word, "eE")) {
        if (consume_one_of(word, "+-") == '-') exponent_sign = -1;
        exponent = consume_digits(word);
        if (exponent.empty()) return std::nullopt;
        json.append(exponent_sign < 0 ? "e-" : "e").append(exponent);
    }
    if (!word.empty()) return std::nullopt;
    const bool is_float = has_point || !exponent.empty();
    return is_float && overflows_double(json, integer, exponent, exponent_sign) ? std::nullopt : std::optional(json);
}

std::string consume_and_unescape(std::string_view& rest, bool json, bool is_final) {
    constexpr size_t max_escape_bytes = 16;  // a surrogate pair that starts with \U
    std::string value;
    while (!rest.empty()) {
        std::string_view literal = rest.substr(0, rest.find('\\'));
        if (!is_final && literal.size() == rest.size()) literal = literal.substr(0, utf8::get_complete_size(literal));
        value += utf8::sanitize(literal);
        rest.remove_prefix(literal.size());
        if (!rest.starts_with('\\') || (!is_final && rest.size() < max_escape_bytes)) break;
        rest.remove_prefix(1);
        if (rest.empty()) return value + '\\';
        if (const std::optional<char> decoded = grammar::decode_short_escape(rest[0], !json || rest[0] != '/')) {
            value += *decoded;
            rest.remove_prefix(1);
        } else if (rest[0] == '\n' || rest.starts_with("\r\n")) {
            rest.remove_prefix(rest.find('\n') + 1);
        } else if (const std::optional<NumericEscape> parsed = parse_numeric_escape(rest)) {
            const NumericEscape escape = resolve_surrogates(*parsed, rest.substr(parsed->size));
            utf8::append(value, escape.code);
            rest.remove_prefix(escape.size);
        } else {
            value += '\\';
        }
    }
    return value;
}

}  // namespace

std::string unescape(std::string_view raw, bool json) {
    return consume_and_unescape(raw, json, true);
}

std::string unescape_prefix(std::string_view& raw, bool json) {
    return consume_and_unescape(raw, json, false);
}

std::string escape(std::string_view text) {
    constexpr std::string_view special = "\"\\\n\r\t";
    constexpr std::string_view letters = "\"\\nrt";
    std::string json;
    for (const char byte : text) {
        if (const size_t index = special.find(byte); index != std::string_view::npos) {
            json += {'\\', letters[index]};
        } else if (static_cast<unsigned char>(byte) < 0x20) {
            json += std::format("\\u{:04x}", static_cast<int>(byte));
        } else {
            json += byte;
        }
    }
    return json;
}

void JsonObjectWriter::add_key(std::string key) {
    if (!members_.empty()) members_.back().end = json_->size();
    json_->append(members_.empty() ? "\"" : ",\"").append(escape(key)).append("\":");
    members_.push_back({std::move(key), json_->size()});
}

std::string_view JsonObjectWriter::get_value(const Member& member) const {
    return std::string_view(*json_).substr(0, member.end).substr(member.begin);
}

std::optional<std::string_view> JsonObjectWriter::find_value(std::string_view key) const {
    const auto found = std::ranges::find(members_.rbegin(), members_.rend(), key, &Member::key);
    return found != members_.rend() ? std::optional(get_value(*found)) : std::nullopt;
}

bool JsonObjectWriter::close_object() {
    std::map<std::string_view, std::string_view> latest;
    for (const Member& member : members_) latest[member.key] = get_value(member);
    const bool is_unique = latest.size() == members_.size();
    if (!is_unique) {
        std::string text;
        JsonObjectWriter unique(text);
        for (const Member& member : members_) {
            const auto entry = latest.extract(member.key);
            if (!entry) continue;
            unique.add_key(member.key);
            text += entry.mapped();
        }
        json_->replace(start_, std::string::npos, text);
    }
    *json_ += '}';
    return is_unique;
}

std::optional<std::string> word_to_json(std::string_view word) {
    if (word == "True" || word == "true") return "true";
    if (word == "False" || word == "false") return "false";
    if (word == "None" || word == "null") return "null";
    return number_to_json(word);
}

}  // namespace runnel::call_literals
