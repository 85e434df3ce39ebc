#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "grammar/lexical.h"

namespace runnel::grammar {

struct StringTransitions;

/// A nondeterministic lexer for the quotes, escapes and UTF-8 of a string literal. It does not check the value.
/// A byte can have several transitions: in Python syntax a quote may close the string, be part of it, or belong to a
/// triple quote. Later bytes eliminate all but the interpretation that the tool call parser chooses.
class StringLexer {
public:
    /// Returns the transitions that start a string with `byte`; none if `byte` is not a quote.
    static StringTransitions lex_opening_quote(char byte, bool python);

    /// Returns a lexer for text without quotes and escapes.
    static StringLexer make_raw();

    StringTransitions lex_byte(char byte) const;

    /// Returns whether the closing quotes have started, so that the value must be complete.
    bool has_value_ended() const { return mode_ == Mode::Closing || mode_ == Mode::Closed; }
    bool is_closed() const { return mode_ == Mode::Closed; }

    /// Returns whether an ordinary character would denote itself here, unless it satisfies `can_follow_string`.
    bool is_at_character_boundary() const { return mode_ == Mode::Body && lookahead_ != NegativeLookahead::Octal; }

    /// Returns whether the incomplete character, if any, can end in a CodePointRange that satisfies `can_accept`.
    template <typename Predicate>
    bool can_finish_character(const Predicate& can_accept) const {
        if (is_at_character_boundary()) return true;
        std::array<CodePointRange, 2> storage;
        const std::span<const CodePointRange> ranges = get_pending_ranges(storage);
        return ranges.empty() || std::any_of(ranges.begin(), ranges.end(), can_accept);
    }

    bool operator==(const StringLexer&) const = default;

private:
    enum class Mode : uint8_t {
        Opening,
        Body,
        Utf8,
        Backslash,
        EscapeDigits,
        SurrogateBackslash,
        SurrogateLetter,
        Closing,
        Closed
    };

    /// The bytes that must not come next, because they would make the parser interpret the preceding bytes differently.
    enum class NegativeLookahead : uint8_t { None, StringFollower, Octal };

    void lex_body(char byte, StringTransitions& transitions) const;
    void lex_quote(StringTransitions& transitions) const;
    void lex_escape(char byte, StringTransitions& transitions) const;
    void lex_digit(unsigned digit, StringTransitions& transitions) const;
    StringLexer enter_mode(Mode mode) const;
    StringLexer enter_counted_mode(Mode mode, int count, int bits, char32_t min_value) const;

    /// Returns the ranges in which the incomplete character, if any, can end. The result may point into `storage`.
    std::span<const CodePointRange> get_pending_ranges(std::array<CodePointRange, 2>& storage) const;

    /// Returns the values that the digits read so far can still reach.
    CodePointRange compute_value_range() const;

    char32_t value_ = 0;           ///< accumulated from escape digits or UTF-8 bytes
    char32_t min_value_ = 0;       ///< excludes overlong UTF-8 and invalid low surrogates
    char32_t high_surrogate_ = 0;  ///< 0 unless inside a surrogate pair
    Mode mode_ = Mode::Body;
    NegativeLookahead lookahead_ = NegativeLookahead::None;  ///< in EscapeDigits, applies after the last digit
    char quote_ = '"';
    uint8_t remaining_count_ = 0;  ///< digits, UTF-8 bytes or quotes
    uint8_t bits_per_digit_ = 0;
    uint8_t trailing_quote_count_ = 0;  ///< unescaped quotes at the end of the value
    bool python_ = false;
    bool raw_ = false;
    bool is_triple_quoted_ = false;
    bool is_at_start_ = false;
    bool allows_surrogate_ = false;  ///< true in a \u escape
};

struct StringTransition {
    StringLexer next;
    std::array<char32_t, 2> codes{};  ///< code points to append to the value
    uint8_t code_count = 0;

    std::span<const char32_t> get_codes() const { return {codes.data(), code_count}; }
};

struct StringTransitions {
    std::array<StringTransition, 3> items;
    size_t size = 0;

    void add(const StringLexer& next) { items[size++] = {next}; }
    void add(const StringLexer& next, char32_t code) { items[size++] = {next, {code}, 1}; }

    const StringTransition* begin() const { return items.data(); }
    const StringTransition* end() const { return items.data() + size; }
};

}  // namespace runnel::grammar
