#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>

#include "grammar/container.h"
#include "grammar/matcher.h"
#include "grammar/number_prefix.h"
#include "grammar/string_lexer.h"
#include "grammar/tags.h"

namespace runnel::grammar {

/// One configuration of the pushdown automaton: the innermost construct, above a persistent stack of open containers.
struct Matcher::ParseState {
    struct Literal {
        std::string_view remaining;
        bool operator==(const Literal&) const = default;
    };
    struct String {
        StringLexer lexer;
        StringPrefix value;
        EndTagGuard guard;
        bool operator==(const String&) const = default;
    };
    struct QuotedKey {
        StringLexer lexer;
        KeyPrefix key;
        EndTagGuard guard;
        bool operator==(const QuotedKey&) const = default;
    };
    /// A string between XML tags. The parser strips one newline at each end, so these are not part of the value.
    struct RawString {
        String string;
        bool is_adjacent_to_tag = false;  ///< no byte, not even a newline, has followed the start tag
        bool ends_with_newline = false;
        std::optional<std::string> text;  ///< the value, kept while the parser could infer a non-string type
        std::optional<std::string> line;  ///< the current line, while it may be a parameter's start tag
        bool operator==(const RawString&) const = default;
    };
    using Top = std::variant<Container, Literal, NumberPrefix, String, QuotedKey, KeyPrefix, RawString>;

    struct Frame {
        Container container;  ///< its state after the nested value, or before the nested key
        std::shared_ptr<const Frame> parent;
    };

    Top top;
    std::shared_ptr<const Frame> parent;
    SyntaxOptions syntax;

    bool operator==(const ParseState&) const = default;
};

/// The transition function: appends to `results` the successors of parse states on one byte, up to `max_states`.
class ParseStateTransition {
public:
    using ParseState = Matcher::ParseState;

    ParseStateTransition(char byte, std::vector<ParseState>& results) : byte_(byte), results_(results) {}

    void advance(const ParseState& state);

private:
    using Stack = std::shared_ptr<const ParseState::Frame>;
    using Kind = Container::Kind;
    using Expect = Container::Expect;

    static Stack push_frame(Container container, const Stack& parent);
    void add_result(ParseState::Top top, const Stack& parent);
    bool mark_returned(const Stack& parent);
    void end_value(const Stack& parent);

    // JSON and Python syntax, in parse_state.cpp.
    void advance(const Container& container, const Stack& parent);
    void advance(const ParseState::Literal& literal, const Stack& parent);
    void advance(const NumberPrefix& number, const Stack& parent);
    void advance(const ParseState::String& string, const Stack& parent);
    void advance(const ParseState::QuotedKey& quoted, const Stack& parent);
    void advance(const KeyPrefix& key, const Stack& parent);
    void emit_expecting(Container container, Expect next, const Stack& parent);
    void close_container(const Container& container, const Stack& parent);
    void start_item(const Container& container, const Stack& parent);
    void start_value(const Container& container, const SchemaNode* node, const Stack& parent);
    template <typename Enter>
    void start_scalar(const SchemaNode& node, bool after_tag, const Enter& enter);
    bool is_line_continuation(const StringTransition& step) const;

    // XML syntax, in parse_state_xml.cpp.
    void advance(const ParseState::RawString& raw, const Stack& parent);
    void advance_tags(const Container& container, const Stack& parent);
    void advance_tag_name(const KeyPrefix& name, const Stack& parent);
    void start_tag(const Container& container, const Stack& parent);
    void end_unclosed_value(Container parameters, const Stack& parent, bool is_line_start);
    void start_raw_strings(Container parameters, const Stack& parent);

    char byte_;
    SyntaxOptions syntax_;
    std::vector<ParseState>& results_;
    std::set<Stack> returned_frames_;
};

}  // namespace runnel::grammar
