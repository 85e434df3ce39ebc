#include "grammar/gbnf_syntax.h"

#include <algorithm>
#include <charconv>
#include <format>
#include <map>
#include <optional>
#include <utility>

#include "base/utf8.h"

namespace runnel::grammar {
namespace {

constexpr size_t max_quoted_name_length = 60;

bool is_rule_name_byte(char byte) {
    return is_letter(byte) || is_digit(byte) || byte == '-' || byte == '_';
}

class GbnfParser {
public:
    GbnfParser(std::string_view text, const Tokenizer& tokenizer, WorkBudget& budget)
        : text_(text), tokenizer_(tokenizer), budget_(budget) {}

    std::vector<GbnfRule> parse() {
        intern_rule("root");
        for (skip_space(true); !is_at_end(); skip_space(true)) parse_rule();
        for (const GbnfRule& rule : rules_) {
            if (!rule.body.children.empty()) continue;
            throw_at(rule.offset, "the rule \"{}\" is not defined", utf8::truncate(rule.name, max_quoted_name_length));
        }
        return std::move(rules_);
    }

private:
    using Kind = Expression::Kind;

    template <typename... Args>
    [[noreturn]] void throw_at(size_t offset, std::format_string<Args...> message, Args&&... args) const {
        throw_error("{}: {}", format_source_location(text_, offset), std::format(message, std::forward<Args>(args)...));
    }

    bool is_at_end() const { return offset_ >= text_.size(); }
    char peek() const { return is_at_end() ? '\0' : text_[offset_]; }

    bool consume(std::string_view expected) {
        if (!text_.substr(offset_).starts_with(expected)) return false;
        offset_ += expected.size();
        return true;
    }

    void expect(std::string_view expected) {
        if (!consume(expected)) throw_at(offset_, "expected '{}'", expected);
    }

    void skip_space(bool skip_newlines) {
        while (true) {
            if (peek() == '#') offset_ = std::min(text_.find_first_of("\r\n", offset_), text_.size());
            if (peek() != ' ' && peek() != '\t' && !(skip_newlines && is_space(peek()))) return;
            ++offset_;
        }
    }

    /// Newlines count as whitespace only inside parentheses.
    void skip_space() { skip_space(group_depth_ > 0); }

    std::string_view parse_name() {
        const size_t start = offset_;
        while (is_rule_name_byte(peek())) ++offset_;
        return text_.substr(start, offset_ - start);
    }

    /// Returns the rule's id. Until the rule is defined, its offset is that of its first use.
    uint32_t intern_rule(std::string_view rule_name) {
        const auto [entry, is_new] = rule_ids_.try_emplace(rule_name, rules_.size());
        if (is_new) {
            budget_.spend_units(8 + rule_name.size() / bytes_per_work_unit);
            rules_.push_back({std::string(rule_name), offset_ - std::min(offset_, rule_name.size())});
        }
        return entry->second;
    }

    void parse_rule() {
        const size_t start = offset_;
        const std::string_view rule_name = parse_name();
        if (rule_name.empty()) throw_at(offset_, "expected the name of a rule");
        const uint32_t id = intern_rule(rule_name);
        skip_space(false);
        expect("::=");
        skip_space(true);
        Expression body = parse_alternation();
        if (!is_at_end() && peek() != '\r' && peek() != '\n') throw_at(offset_, "expected the end of the line");
        rules_[id].offset = start;
        rules_[id].body = std::move(body);  // a later definition replaces an earlier one
    }

    /// No rule starts with '|', so one at the start of a later line continues the current rule.
    bool consume_alternation_bar() {
        const size_t start = offset_;
        skip_space(true);
        const bool found = consume("|");
        skip_space(true);
        if (!found) offset_ = start;
        return found;
    }

    Expression parse_alternation() {
        Expression node{Kind::Alternation};
        do {
            node.children.push_back(parse_sequence());
        } while (consume_alternation_bar());
        return node;
    }

    Expression parse_sequence() {
        budget_.spend_units(3);
        Expression node;
        while (std::optional<Expression> next = parse_atom()) {
            skip_space();
            node.children.push_back(parse_quantifiers(std::move(*next)));
        }
        return node;
    }

    std::optional<Expression> parse_atom() {
        budget_.spend_units(3);
        if (consume("\"")) return parse_literal();
        if (consume("[")) return parse_character_class();
        if (consume(".")) return Expression{Kind::Characters, invert_ranges({})};
        if (peek() == '<' || peek() == '!') return parse_token();
        if (peek() == '(') return parse_group();
        if (is_rule_name_byte(peek())) return Expression{.kind = Kind::Rule, .id = intern_rule(parse_name())};
        if (std::string_view("*+?{").contains(peek())) throw_at(offset_, "there is nothing to repeat");
        return std::nullopt;
    }

    Expression parse_group() {
        if (++group_depth_ > Expression::max_depth) throw_at(offset_, "groups are nested too deeply");
        expect("(");
        skip_space();
        Expression body = parse_alternation();
        expect(")");
        --group_depth_;
        return body;
    }

    Expression parse_quantifiers(Expression body) {
        constexpr int max_quantifier_count = 4;
        for (int quantifier_count = 0;; ++quantifier_count) {
            const size_t start = offset_;
            Expression repeat{.kind = Kind::Repeat, .max = Expression::unbounded};
            if (consume("+")) {
                repeat.min = 1;
            } else if (consume("?")) {
                repeat.max = 1;
            } else if (consume("{")) {
                parse_repeat_counts(repeat);
            } else if (!consume("*")) {
                return body;
            }
            if (repeat.min > repeat.max) throw_at(start, "the minimum repetition count exceeds the maximum");
            if (quantifier_count == max_quantifier_count) throw_at(start, "too many consecutive repetition operators");
            repeat.children.push_back(std::move(body));
            body = std::move(repeat);
            skip_space();
        }
    }

    void parse_repeat_counts(Expression& repeat) {
        skip_space();
        repeat.min = parse_integer(Expression::max_count);
        if (!consume(",")) repeat.max = repeat.min;
        skip_space();
        if (repeat.max == Expression::unbounded && peek() != '}') repeat.max = parse_integer(Expression::max_count);
        expect("}");
    }

    uint32_t parse_integer(uint32_t max_value) {
        uint32_t value = 0;
        const auto [end, error] = std::from_chars(text_.data() + offset_, text_.data() + text_.size(), value);
        if (error != std::errc() || value > max_value) throw_at(offset_, "expected an integer up to {}", max_value);
        offset_ = end - text_.data();
        skip_space();
        return value;
    }

    Expression parse_literal() {
        const size_t start = offset_ - 1;
        Expression node;
        while (!consume("\"")) {
            if (is_at_end()) throw_at(start, "this quote is not closed");
            const size_t offset = offset_;
            const char32_t code = parse_character();
            node.children.push_back(make_character_node({{code, code}}, offset));
        }
        return node;
    }

    Expression parse_character_class() {
        const size_t start = offset_ - 1;
        const bool negated = consume("^");
        CodePointSet codes;
        while (!consume("]")) {
            if (is_at_end()) throw_at(start, "this bracket is not closed");
            const char32_t first = parse_character();
            const bool is_range = !text_.substr(offset_).starts_with("-]") && consume("-");
            const char32_t last = is_range ? parse_character() : first;
            if (first <= last) codes.push_back({first, last});  // as in llama.cpp, a reversed range is empty
        }
        return make_character_node(negated ? invert_ranges(std::move(codes)) : merge_ranges(std::move(codes)), start);
    }

    /// Throws Error if `codes` holds only surrogates or nothing: no output could match such a node.
    Expression make_character_node(CodePointSet codes, size_t offset) const {
        std::erase_if(codes, has_only_surrogates);
        if (codes.empty()) throw_at(offset, "no character matches this");
        return {Kind::Characters, std::move(codes)};
    }

    char32_t parse_character() {
        budget_.spend_units(3);
        if (is_at_end()) throw_at(offset_, "expected a character");
        if (consume("\\")) return parse_escape();
        const utf8::DecodedCharacter first = utf8::decode(text_.substr(offset_));
        if (!first.is_valid) throw_at(offset_, "expected UTF-8");
        offset_ += first.size;
        return first.code_point;
    }

    char32_t parse_escape() {
        const size_t start = offset_ - 1;
        const char letter = peek();
        if (const int digit_count = count_hex_escape_digits(letter, true); digit_count > 0) {
            const std::string_view hex = text_.substr(++offset_, digit_count);
            uint32_t code = 0;
            if (std::from_chars(hex.data(), hex.data() + hex.size(), code, 16).ptr - hex.data() != digit_count) {
                throw_at(start, "\\{} needs {} hexadecimal digits", letter, digit_count);
            }
            if (code > max_code_point) throw_at(start, "the code point exceeds U+10FFFF");
            offset_ += digit_count;
            return code;
        }
        const size_t index = std::string_view(R"(tnr\"[]-^)").find(letter);
        if (index == std::string_view::npos) throw_at(start, "unknown escape sequence");
        ++offset_;
        return std::string_view("\t\n\r\\\"[]-^")[index];
    }

    /// Parses `<think>` or `<[id]>`. A leading `!` matches any other token.
    Expression parse_token() {
        const size_t start = offset_;
        const Kind kind = consume("!") ? Kind::NegatedToken : Kind::Token;
        const size_t token_start = offset_;
        expect("<");
        std::optional<TokenId> id;
        if (consume("[")) {
            id = parse_integer(tokenizer_.size() - 1);
            expect("]>");
        } else {
            offset_ = std::min(text_.find('>', offset_), text_.size());
            expect(">");
            id = tokenizer_.find_token(text_.substr(token_start, offset_ - token_start));
        }
        if (!id || tokenizer_.is_unused(*id)) throw_at(start, "the model has no such token");
        if (kind == Kind::Token && tokenizer_.is_eog(*id))
            throw_at(start, "a grammar cannot require an end-of-turn token");
        return {.kind = kind, .id = static_cast<uint32_t>(*id)};
    }

    std::string_view text_;
    const Tokenizer& tokenizer_;
    WorkBudget& budget_;
    size_t offset_ = 0;
    int group_depth_ = 0;
    std::vector<GbnfRule> rules_;
    std::map<std::string_view, uint32_t> rule_ids_;
};

}  // namespace

std::vector<GbnfRule> parse_gbnf(std::string_view text, const Tokenizer& tokenizer, WorkBudget& budget) {
    return GbnfParser(text, tokenizer, budget).parse();
}

std::string format_source_location(std::string_view text, size_t offset) {
    const std::string_view before = text.substr(0, offset);
    const std::string_view line = before.substr(before.rfind('\n') + 1);
    return std::format("line {}, column {}", 1 + std::ranges::count(before, '\n'),
                       1 + std::ssize(line) - std::ranges::count_if(line, utf8::is_continuation));
}

}  // namespace runnel::grammar
