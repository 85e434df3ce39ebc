#include "grammar/regex_syntax.h"

#include <optional>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"

namespace runnel::grammar {
namespace {

/// Returns the set `\s`. Characters on which validators disagree are added only if `will_invert`, so they never match.
CodePointSet make_whitespace_set(bool will_invert) {
    CodePointSet codes = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    if (will_invert) codes.insert(codes.end(), {{0x1C, 0x1F}, {0x85, 0x85}, {0xFEFF, 0xFEFF}});
    return codes;
}

class RegexParser {
public:
    explicit RegexParser(std::string_view pattern) : remaining_(pattern) {}

    ParsedRegex parse() {
        ParsedRegex regex;
        const bool has_lookahead = remaining_.starts_with("^(?=") || remaining_.starts_with("^(?!");
        if (has_lookahead) consume("^");
        while (has_lookahead && (remaining_.starts_with("(?=") || remaining_.starts_with("(?!"))) {
            auto& lookaheads = remaining_[2] == '=' ? regex.positive_lookaheads : regex.negative_lookaheads;
            remaining_.remove_prefix(3);
            lookaheads.push_back(anchor_at_start(parse_group_body()));
        }
        regex.body = has_lookahead ? anchor_at_start(parse_sequence()) : parse_alternation();
        if (!remaining_.empty()) throw_error("'{}' is not supported here", peek());
        return regex;
    }

private:
    using Kind = Expression::Kind;

    static Expression anchor_at_start(Expression node) {
        Expression sequence{.children = {Expression{Kind::Begin}}};
        sequence.children.push_back(std::move(node));
        return sequence;
    }

    /// Returns the byte at `offset`, or 0 after the end of the pattern.
    char peek(size_t offset = 0) const { return offset < remaining_.size() ? remaining_[offset] : '\0'; }

    bool consume(std::string_view text) {
        if (!remaining_.starts_with(text)) return false;
        remaining_.remove_prefix(text.size());
        return true;
    }

    char32_t parse_character() {
        if (remaining_.empty()) throw_error("unexpected end of pattern");
        const utf8::DecodedCharacter first = utf8::decode(remaining_);
        remaining_.remove_prefix(first.size);
        return first.code_point;
    }

    Expression parse_alternation() {
        Expression node{Kind::Alternation};
        do {
            node.children.push_back(parse_sequence());
        } while (consume("|"));
        return node;
    }

    Expression parse_sequence() {
        Expression node;
        while (!remaining_.empty() && peek() != '|' && peek() != ')')
            node.children.push_back(parse_quantifier(parse_atom()));
        return node;
    }

    Expression parse_quantifier(Expression node) {
        Expression repeat{.kind = Kind::Repeat, .max = Expression::unbounded};
        if (consume("+")) {
            repeat.min = 1;
        } else if (consume("?")) {
            repeat.max = 1;
        } else if ((is_digit(peek(1)) || peek(1) == ',') && consume("{")) {
            repeat.min = parse_count().value_or(0);
            repeat.max = consume(",") ? parse_count().value_or(Expression::unbounded) : repeat.min;
            if (!consume("}") || repeat.min > repeat.max)
                throw_error("malformed repetition count; expected {{n}} or {{min,max}} with min <= max");
        } else if (!consume("*")) {
            return node;
        }
        consume("?");  // a lazy quantifier accepts the same strings
        repeat.children.push_back(std::move(node));
        return repeat;
    }

    std::optional<uint32_t> parse_count() {
        std::optional<uint32_t> value;
        while (is_digit(peek())) {
            value = value.value_or(0) * 10 + (parse_character() - '0');
            if (*value > Expression::max_count) throw_error("a repetition count exceeds {}", Expression::max_count);
        }
        return value;
    }

    Expression parse_atom() {
        if (consume("^") || consume("\\A")) return {Kind::Begin};
        if (consume("$") || consume("\\Z") || consume("\\z")) return {Kind::End};
        if (consume("(")) return parse_group();
        if (consume("[")) return {Kind::Characters, parse_character_class()};
        if (consume(".")) return {Kind::Characters, invert_ranges({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
        if (peek() == '*' || peek() == '+' || peek() == '?') throw_error("'{}' has nothing to repeat", peek());
        return {Kind::Characters, parse_class_atom(false)};
    }

    Expression parse_group() {
        if (remaining_.starts_with("?<=") || remaining_.starts_with("?<!")) throw_error("lookbehind is not supported");
        if (consume("?<") || consume("?P<")) {
            while (!consume(">")) parse_character();
        } else if (!consume("?:") && remaining_.starts_with('?')) {
            throw_error("flags, and lookahead other than after a leading '^', are not supported");
        }
        return parse_group_body();
    }

    Expression parse_group_body() {
        if (++depth_ > Expression::max_depth) throw_error("groups are nested deeper than {}", Expression::max_depth);
        Expression node = parse_alternation();
        if (!consume(")")) throw_error("a group is not closed");
        --depth_;
        return node;
    }

    CodePointSet parse_character_class() {
        const bool negated = consume("^");
        const auto is_single = [](const CodePointSet& set) { return set.size() == 1 && set[0].first == set[0].last; };
        CodePointSet codes;
        while (!consume("]")) {
            CodePointSet first = parse_class_atom(negated);
            if (is_single(first) && !remaining_.starts_with("-]") && consume("-")) {
                const CodePointSet last = parse_class_atom(negated);
                if (!is_single(last) || last[0].last < first[0].first) throw_error("a character range is malformed");
                first[0].last = last[0].last;
            }
            codes.append_range(first);
        }
        return negated ? invert_ranges(std::move(codes)) : merge_ranges(std::move(codes));
    }

    /// Parses one character or escape. `will_invert` says that the enclosing character class is negated.
    CodePointSet parse_class_atom(bool will_invert) {
        char32_t code = parse_character();
        if (code != '\\') return {{code, code}};
        code = parse_character();
        if (code == 'd' || code == 'D' || code == 'w' || code == 'W' || code == 's' || code == 'S') {
            const bool negated = code < 'a';
            CodePointSet codes = {{'0', '9'}};
            if (code == 'w' || code == 'W') codes.insert(codes.end(), {{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
            if (code == 's' || code == 'S') codes = make_whitespace_set(will_invert != negated);
            return negated ? invert_ranges(std::move(codes)) : merge_ranges(std::move(codes));
        }
        if (code < 0x80) code = parse_escape(static_cast<char>(code));
        return {{code, code}};
    }

    char32_t parse_escape(char letter) {
        if (!is_letter(letter) && !is_digit(letter)) return letter;
        if (letter == '0' && !is_digit(peek())) return 0;
        if (const auto decoded = decode_short_escape(letter, true); decoded && letter != 'b') return *decoded;
        const int digit_count = count_hex_escape_digits(letter, true);
        if (digit_count == 0) throw_error("\\{} is not supported", letter);
        char32_t code = 0;
        for (int i = 0; i < digit_count; ++i) {
            const std::optional<unsigned> digit = parse_digit(peek(), 16);
            if (!digit) throw_error("\\{} needs {} hexadecimal digits", letter, digit_count);
            code = code * 16 + *digit;
            remaining_.remove_prefix(1);
        }
        if (code > max_code_point) throw_error("\\{} escape exceeds U+10FFFF", letter);
        return code;
    }

    std::string_view remaining_;
    int depth_ = 0;
};

}  // namespace

ParsedRegex parse_regex(std::string_view pattern) {
    return RegexParser(pattern).parse();
}

}  // namespace runnel::grammar
