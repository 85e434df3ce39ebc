#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/grammar.h"

namespace runnel {

/// Lexes an unquoted tool or argument name by longest match: a run of name bytes, or a declared name verbatim.
class NameLexer {
public:
    /// The tool schemas must outlive the lexer.
    static NameLexer from_tools(std::span<const grammar::ToolSchema> tools);
    static NameLexer from_parameters(const grammar::ToolSchema* tool);

    struct Result {
        std::string name;       ///< empty if the input does not start with a name
        std::string lookahead;  ///< bytes consumed after the name, which the caller must parse
    };

    /// Returns the result once the name has ended, and resets the lexer for the next name.
    std::optional<Result> push_byte(char byte);

private:
    explicit NameLexer(char terminator) : terminator_(terminator) {}
    void declare_name(std::string_view name);
    void declare_properties(const Json& schema);

    char terminator_;                                ///< the first non-whitespace byte after a name
    std::vector<std::string_view> irregular_names_;  ///< declared names that contain other bytes than name bytes
    std::string text_;
    size_t name_byte_count_ = 0;  ///< length of the run of name bytes at the start of `text_`
};

}  // namespace runnel
