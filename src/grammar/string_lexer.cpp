#include "grammar/string_lexer.h"

#include <algorithm>

#include "base/utf8.h"
#include "grammar/partial_character.h"

namespace runnel::grammar {
StringTransitions StringLexer::lex_opening_quote(char byte, bool python) {
    StringTransitions transitions;
    if (byte != '"' && (byte != '\'' || !python)) return transitions;
    StringLexer lexer;
    lexer.quote_ = byte;
    lexer.python_ = python;
    lexer.is_at_start_ = true;
    transitions.add(lexer);
    if (python) {
        lexer.is_triple_quoted_ = true;
        transitions.add(lexer.enter_counted_mode(Mode::Opening, 2, 0, 0));
    }
    return transitions;
}

StringLexer StringLexer::make_raw() {
    StringLexer lexer;
    lexer.raw_ = true;
    return lexer;
}

StringTransitions StringLexer::lex_byte(char byte) const {
    StringTransitions transitions;
    switch (mode_) {
        case Mode::Opening:
        case Mode::Closing:
            if (byte != quote_) break;
            transitions.add(remaining_count_ > 1 ? enter_counted_mode(mode_, remaining_count_ - 1, 0, 0)
                                                 : enter_mode(mode_ == Mode::Opening ? Mode::Body : Mode::Closed));
            break;
        case Mode::Body:
            lex_body(byte, transitions);
            break;
        case Mode::Utf8:
            if (utf8::is_continuation(byte)) lex_digit(byte & 0x3F, transitions);
            break;
        case Mode::Backslash:
            lex_escape(byte, transitions);
            break;
        case Mode::EscapeDigits:
            if (const auto digit = parse_digit(byte, 1U << bits_per_digit_)) lex_digit(*digit, transitions);
            break;
        case Mode::SurrogateBackslash:
        case Mode::SurrogateLetter:
            if (byte == (mode_ == Mode::SurrogateBackslash ? '\\' : 'u')) {
                StringLexer next = *this;
                next.mode_ = mode_ == Mode::SurrogateBackslash ? Mode::SurrogateLetter : Mode::EscapeDigits;
                transitions.add(next);
            }
            break;
        case Mode::Closed:
            break;
    }
    return transitions;
}

void StringLexer::lex_body(char byte, StringTransitions& transitions) const {
    if (lookahead_ == NegativeLookahead::StringFollower && can_follow_string(byte)) return;
    if (lookahead_ == NegativeLookahead::Octal && parse_digit(byte, 8)) return;
    const auto code = static_cast<unsigned char>(byte);
    if (raw_ && is_ascii(byte)) {
        transitions.add(*this, code);
    } else if (byte == quote_) {
        lex_quote(transitions);
    } else if (byte == '\\') {
        StringLexer next = enter_mode(Mode::Backslash);
        next.lookahead_ = lookahead_;
        transitions.add(next);
    } else if (code >= 0xC2 && code <= 0xF4) {
        const int size = code < 0xE0 ? 2 : code < 0xF0 ? 3 : 4;
        StringLexer next = enter_counted_mode(Mode::Utf8, size - 1, 6, min_code_point_by_size[size]);
        next.value_ = code & (0x7FU >> size);
        transitions.add(next);
    } else if (code < 0x80 && (code >= 0x20 || (python_ && is_space(byte)))) {
        StringLexer next = enter_mode(Mode::Body);
        if (lookahead_ == NegativeLookahead::StringFollower && is_space(byte)) next.lookahead_ = lookahead_;
        transitions.add(next, code);
    }
}

void StringLexer::lex_quote(StringTransitions& transitions) const {
    transitions.add(is_triple_quoted_ ? enter_counted_mode(Mode::Closing, 2, 0, 0) : enter_mode(Mode::Closed));
    // A quote inside the value must not be the third in a row, which would open or close a triple-quoted string.
    if (!python_ || is_at_start_ || trailing_quote_count_ == 2) return;
    StringLexer next = enter_mode(Mode::Body);
    next.trailing_quote_count_ = trailing_quote_count_ + 1;
    if (!is_triple_quoted_) next.lookahead_ = NegativeLookahead::StringFollower;
    transitions.add(next, quote_);
}

void StringLexer::lex_escape(char byte, StringTransitions& transitions) const {
    if (const auto code = decode_short_escape(byte, python_)) return transitions.add(enter_mode(Mode::Body), *code);
    if (const int digit_count = count_hex_escape_digits(byte, python_); digit_count > 0) {
        StringLexer next = enter_counted_mode(Mode::EscapeDigits, digit_count, 4, 0);
        next.allows_surrogate_ = byte == 'u';
        return transitions.add(next);
    }
    if (!python_ || byte == '\r') return;
    if (byte == '\n') return transitions.add(enter_mode(Mode::Body));
    if (const std::optional<unsigned> digit = parse_digit(byte, 8)) {
        for (int digit_count = 1; digit_count <= 3; ++digit_count) {
            StringLexer next = enter_counted_mode(Mode::EscapeDigits, digit_count, 3, 0);
            if (digit_count < 3) next.lookahead_ = NegativeLookahead::Octal;
            next.lex_digit(*digit, transitions);
        }
        return;
    }
    // Unknown escape: the backslash and the byte both denote themselves.
    enter_mode(Mode::Body).lex_body(byte, transitions);
    if (transitions.size == 0) return;
    StringTransition& transition = transitions.items[0];
    transition.codes = {'\\', transition.codes[0]};
    ++transition.code_count;
}

void StringLexer::lex_digit(unsigned digit, StringTransitions& transitions) const {
    StringLexer next = *this;
    next.value_ = value_ << bits_per_digit_ | digit;
    --next.remaining_count_;
    std::array<CodePointRange, 2> storage;
    if (next.get_pending_ranges(storage).empty()) return;
    if (next.remaining_count_ > 0) return transitions.add(next);

    const char32_t code = next.value_;
    if (high_surrogate_ == 0 && code >= first_high_surrogate && code < first_low_surrogate) {
        next = enter_counted_mode(Mode::SurrogateBackslash, 4, 4, first_low_surrogate);
        next.high_surrogate_ = code;
        return transitions.add(next);
    }
    next = enter_mode(Mode::Body);
    next.lookahead_ = lookahead_;
    transitions.add(next, high_surrogate_ != 0 ? join_surrogates(high_surrogate_, code) : code);
}

std::span<const CodePointRange> StringLexer::get_pending_ranges(std::array<CodePointRange, 2>& storage) const {
    // A backslash is accepted only where one of these characters may follow, so that `"red"` has one spelling instead
    // of thousands. '>' is included because the caller may reject the last byte of a delimiter.
    static constexpr std::array<CodePointRange, 7> escapable_ranges = {
        {{0, 0x1F}, {'"', '"'}, {'\'', '\''}, {'/', '/'}, {'>', '>'}, {'\\', '\\'}, {0x7F, max_code_point}}};
    if (mode_ == Mode::Backslash && lookahead_ == NegativeLookahead::None) return escapable_ranges;
    size_t size = 0;
    const auto add_range = [&](char32_t first, char32_t last) {
        if (first <= last) storage[size++] = {first, last};
    };
    if (mode_ == Mode::Backslash) {
        add_range(0, max_code_point);
    } else if (high_surrogate_ != 0) {
        const CodePointRange low = compute_value_range();
        add_range(join_surrogates(high_surrogate_, low.first),
                  join_surrogates(high_surrogate_, std::min(low.last, last_surrogate)));
    } else if (mode_ == Mode::Utf8 || mode_ == Mode::EscapeDigits) {
        const auto [first, last] = compute_value_range();
        if (!has_only_surrogates({first, last})) add_range(first, last);
        if (allows_surrogate_ && first < first_low_surrogate && last >= first_high_surrogate) {
            add_range(join_surrogates(std::max(first, first_high_surrogate), first_low_surrogate),
                      join_surrogates(std::min<char32_t>(last, first_low_surrogate - 1), last_surrogate));
        }
    }
    return {storage.data(), size};
}

CodePointRange StringLexer::compute_value_range() const {
    const uint64_t first = uint64_t{value_} << (bits_per_digit_ * remaining_count_);
    const uint64_t last = first + (uint64_t{1} << (bits_per_digit_ * remaining_count_)) - 1;
    return {static_cast<char32_t>(std::max<uint64_t>(first, min_value_)),
            static_cast<char32_t>(std::min<uint64_t>(last, max_code_point))};
}

StringLexer StringLexer::enter_mode(Mode mode) const {
    StringLexer next;
    next.mode_ = mode;
    next.quote_ = quote_;
    next.python_ = python_;
    next.raw_ = raw_;
    next.is_triple_quoted_ = is_triple_quoted_;
    return next;
}

StringLexer StringLexer::enter_counted_mode(Mode mode, int count, int bits, char32_t min_value) const {
    StringLexer next = enter_mode(mode);
    next.remaining_count_ = count;
    next.bits_per_digit_ = bits;
    next.min_value_ = min_value;
    return next;
}

}  // namespace runnel::grammar
