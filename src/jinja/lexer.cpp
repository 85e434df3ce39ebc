#include "jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/strings.h"

namespace runnel::jinja {
namespace {

/// Consumes up to `max_digits` digits in `base` from the start of `rest`. Surrogates become U+FFFD.
char32_t consume_code_point(std::string_view& rest, size_t max_digits, int base, bool requires_all_digits) {
    uint32_t code_point = 0;
    const std::string_view field = rest.substr(0, max_digits);
    const char* end = std::from_chars(field.data(), field.data() + field.size(), code_point, base).ptr;
    const auto digit_count = static_cast<size_t>(end - field.data());
    if ((requires_all_digits && digit_count != max_digits) || code_point > 0x10FFFF)
        throw_error("a string has a malformed escape");
    rest.remove_prefix(digit_count);
    return code_point >= 0xD800 && code_point < 0xE000 ? utf8::replacement_character : code_point;
}

/// Decodes Python's escape sequences; an unknown one keeps its backslash. `rest` must not end inside an escape.
std::string unescape(std::string_view rest) {
    std::string out;
    for (size_t offset = rest.find('\\'); offset != Text::npos; offset = rest.find('\\')) {
        out += rest.substr(0, offset);
        const char letter = rest[offset + 1];
        const bool is_octal = letter >= '0' && letter <= '7';
        rest.remove_prefix(offset + (is_octal ? 1 : 2));
        if (const size_t index = std::string_view("\\'\"abfnrtv").find(letter); index != Text::npos) {
            out += "\\'\"\a\b\f\n\r\t\v"[index];
        } else if (is_octal) {
            utf8::append(out, consume_code_point(rest, 3, 8, false));
        } else if (letter == 'x' || letter == 'u' || letter == 'U') {
            utf8::append(out, consume_code_point(rest, letter == 'x' ? 2 : letter == 'u' ? 4 : 8, 16, true));
        } else if (letter == 'N') {
            throw_error("the escape \\N is not supported");
        } else if (letter != '\n') {
            out += {'\\', letter};
        }
    }
    return out += rest;
}

class Lexer {
public:
    Lexer(std::string_view source, int& line) : line_(line) {
        source_ = replace(replace(Text(source), "\r\n", "\n"), "\r", "\n");
        if (source_.view().ends_with('\n')) source_ = source_.substr(0, source_.size() - 1);
    }

    std::vector<Token> tokenize() {
        for (size_t tag_begin = find_tag_begin(0); tag_begin != Text::npos; tag_begin = find_tag_begin(offset_)) {
            const char kind = source_.view()[tag_begin + 1];
            lex_data(tag_begin);
            if (kind == '#') {
                skip_comment();
            } else if (const size_t close_offset = match_keyword_tag(tag_begin, "raw"); close_offset != Text::npos) {
                lex_raw_block(close_offset);
            } else {
                lex_tag(kind == '%');
            }
        }
        if (offset_ < source_.size()) emit_token(Token::Kind::data, Text(get_remaining()));
        emit_token(Token::Kind::end, "");
        return std::move(tokens_);
    }

private:
    std::string_view get_remaining() const { return source_.view().substr(offset_); }
    char get_byte(size_t offset) const { return offset < source_.view().size() ? source_.view()[offset] : '\0'; }
    void emit_token(Token::Kind kind, Value value) { tokens_.push_back({kind, line_, std::move(value)}); }

    void advance_to(size_t offset) {
        line_ += static_cast<int>(std::count(source_.view().begin() + offset_, source_.view().begin() + offset, '\n'));
        offset_ = offset;
    }

    size_t skip_space(size_t offset) const { return source_.size() - strip(source_.substr(offset), Side::left).size(); }
    size_t skip_sign(size_t offset) const {
        return get_byte(offset) == '-' || get_byte(offset) == '+' ? offset + 1 : offset;
    }

    size_t find_tag_begin(size_t from) const {
        for (size_t offset = source_.find("{", from); offset != Text::npos; offset = source_.find("{", offset + 1)) {
            if (const char next = get_byte(offset + 1); next == '{' || next == '%' || next == '#') return offset;
        }
        return Text::npos;
    }

    /// Returns the offset of the closing sign or "%}" if the tag at `tag_begin` contains only `name`, else npos.
    size_t match_keyword_tag(size_t tag_begin, std::string_view name) const {
        if (get_byte(tag_begin + 1) != '%') return Text::npos;
        const size_t name_begin = skip_space(skip_sign(tag_begin + 2));
        if (!source_.view().substr(name_begin).starts_with(name)) return Text::npos;
        const size_t close_offset = skip_space(name_begin + name.size());
        return source_.view().substr(skip_sign(close_offset)).starts_with("%}") ? close_offset : Text::npos;
    }

    /// Consumes the text before `tag_begin` and the opening delimiter of that tag.
    void lex_data(size_t tag_begin) {
        Text data = source_.substr(offset_, tag_begin - offset_);
        const char sign = get_byte(tag_begin + 2);
        if (sign == '-') {
            data = strip(data, Side::right);
        } else if (sign != '+' && get_byte(tag_begin + 1) != '{') {
            const size_t line_start = data.view().rfind('\n') + 1;  // 0 if there is none
            const bool is_at_line_start = line_start > 0 || offset_ == 0 || get_byte(offset_ - 1) == '\n';
            if (is_at_line_start && strip(data.substr(line_start)).empty()) data = data.substr(0, line_start);
        }
        if (!data.empty()) emit_token(Token::Kind::data, Text(data.view()));  // copy to drop spare capacity
        advance_to(skip_sign(tag_begin + 2));
    }

    /// Consumes `delimiter`, such as "%}", with its "-" or "+" sign and the whitespace that it trims.
    bool accept_tag_end(std::string_view delimiter) {
        const bool is_tag = delimiter != "}}";
        const char sign = get_byte(offset_);
        const size_t begin = sign == '-' || (sign == '+' && is_tag) ? offset_ + 1 : offset_;
        if (!source_.view().substr(begin).starts_with(delimiter)) return false;
        advance_to(sign == '-' ? skip_space(begin + 2) : begin + 2);
        if (is_tag && sign != '+' && get_byte(offset_) == '\n') advance_to(offset_ + 1);
        return true;
    }

    void skip_comment() {
        const size_t end = source_.find("#}", offset_);
        if (end == Text::npos) throw_error("a comment is not closed");
        advance_to(end > offset_ && skip_sign(end - 1) == end ? end - 1 : end);
        accept_tag_end("#}");
    }

    /// `close_offset` is the offset of the closing sign or "%}" of the `raw` tag.
    void lex_raw_block(size_t close_offset) {
        advance_to(get_byte(close_offset) == '-' ? skip_space(close_offset + 3) : skip_sign(close_offset) + 2);
        for (size_t begin = find_tag_begin(offset_); begin != Text::npos; begin = find_tag_begin(begin + 1)) {
            const size_t end = match_keyword_tag(begin, "endraw");
            if (end == Text::npos) continue;
            lex_data(begin);
            advance_to(end);
            accept_tag_end("%}");
            return;
        }
        throw_error("'raw' has no 'endraw'");
    }

    void lex_tag(bool is_statement) {
        const std::string_view delimiter = is_statement ? "%}" : "}}";
        emit_token(Token::Kind::delimiter, is_statement ? "{%" : "{{");
        bracket_depth_ = 0;
        for (;;) {
            advance_to(skip_space(offset_));
            if (get_remaining().empty()) throw_error("expected '{}' before the end of the template", delimiter);
            const int line = line_;
            if (bracket_depth_ <= 0 && accept_tag_end(delimiter)) {
                tokens_.push_back({Token::Kind::delimiter, line, Text(delimiter)});
                return;
            }
            const char first = get_remaining()[0];
            if (is_digit(first)) {
                lex_number();
            } else if (first == '\'' || first == '"') {
                lex_string(first);
            } else if (!lex_name()) {
                lex_symbol();
            }
        }
    }

    bool lex_name() {
        size_t size = 0;
        while (size < get_remaining().size()) {
            const utf8::DecodedCharacter next = utf8::decode(get_remaining().substr(size));
            if (!is_letter(next.code_point) && !is_digit(next.code_point) && next.code_point != '_') break;
            size += next.size;
        }
        if (size > 0) emit_token(Token::Kind::name, Text(get_remaining().substr(0, size)));
        offset_ += size;
        return size > 0;
    }

    void lex_symbol() {
        const std::string_view lookahead = get_remaining().substr(0, 2);
        constexpr std::string_view pairs[] = {"//", "**", "==", "!=", "<=", ">="};
        const bool is_pair = std::ranges::contains(pairs, lookahead);
        const char first = lookahead[0];
        if (!is_pair && !std::string_view("+-*/%~[](){}<>=.:|,").contains(first)) {
            throw_error("unexpected character '{}'", get_remaining().substr(0, find_byte_offset(get_remaining(), 1)));
        }
        if (first == '(' || first == '[' || first == '{') ++bracket_depth_;
        if (first == ')' || first == ']' || first == '}') --bracket_depth_;
        emit_token(Token::Kind::symbol, Text(lookahead.substr(0, is_pair ? 2 : 1)));
        offset_ += is_pair ? 2 : 1;
    }

    void lex_string(char quote) {
        size_t end = offset_ + 1;
        while (end < source_.size() && get_byte(end) != quote) end += get_byte(end) == '\\' ? 2 : 1;
        if (end >= source_.size()) throw_error("a string is not closed");
        emit_token(Token::Kind::literal, Text(unescape(get_remaining().substr(1, end - offset_ - 1))));
        advance_to(end + 1);
    }

    void lex_number() {
        const size_t prefix_index =
            get_byte(offset_) == '0' ? std::string_view("bBoOxX").find(get_byte(offset_ + 1)) : Text::npos;
        constexpr int bases[] = {2, 8, 16};
        const int base = prefix_index == Text::npos ? 10 : bases[prefix_index / 2];
        const std::string_view digits = base == 16 ? "0123456789abcdefABCDEF_" : "0123456789_";
        const auto skip_digits = [&](size_t offset) {
            return std::min(source_.view().find_first_not_of(digits, offset), source_.size());
        };
        const size_t begin = base == 10 ? offset_ : offset_ + 2, integer_end = skip_digits(begin);
        size_t end = integer_end;
        if (base == 10 && get_byte(offset_ - 1) != '.') {  // `rows.0.1` is two subscripts, not a float
            if (get_byte(end) == '.' && is_digit(get_byte(end + 1))) end = skip_digits(end + 1);
            const size_t exponent = skip_sign(end + 1);
            if ((get_byte(end) == 'e' || get_byte(end) == 'E') && is_digit(get_byte(exponent)))
                end = skip_digits(exponent);
        }
        std::string text(source_.view().substr(begin, end - begin));
        std::erase(text, '_');
        int64_t integer = 0;
        double floating = 0;
        const char* last = text.data() + text.size();
        const auto result = end == integer_end ? std::from_chars(text.c_str(), last, integer, base)
                                               : std::from_chars(text.c_str(), last, floating);
        if (result.ec != std::errc() || result.ptr != last)
            throw_error("the number '{}' is not supported", utf8::truncate(text, 40));
        emit_token(Token::Kind::literal, end == integer_end ? Value(integer) : Value(floating));
        offset_ = end;
    }

    Text source_;
    size_t offset_ = 0;
    int& line_;
    int bracket_depth_ = 0;  ///< inside brackets, "}}" does not end the tag
    std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source, int& line) {
    return Lexer(source, line).tokenize();
}

}  // namespace runnel::jinja
