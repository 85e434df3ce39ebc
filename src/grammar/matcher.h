#pragma once

#include <cstddef>
#include <vector>

#include "grammar/string_rule.h"
#include "grammar/syntax_options.h"

namespace runnel::grammar {

struct ObjectRule;
struct SchemaNode;

/// A nondeterministic pushdown automaton after a viable prefix, which can always be completed to a valid text. It holds
/// one parse state per live alternative, as from `anyOf`. States share their stacks, so copying is cheap.
class Matcher {
public:
    static constexpr size_t max_states = 16'384;
    static constexpr int max_depth = 64;  ///< open brackets; the tool call parser has the same limit

    /// Matches nothing.
    Matcher();
    Matcher(const Matcher&);
    Matcher(Matcher&&) noexcept;
    Matcher& operator=(const Matcher&);
    Matcher& operator=(Matcher&&) noexcept;
    ~Matcher();

    /// Adds an alternative that matches one value of `node`.
    void add_value(const SchemaNode& node, SyntaxOptions syntax);

    /// Adds `[name(key=value, ...), ...]`. `tools` has one property per tool; its property limits count the calls.
    void add_pythonic_calls(const ObjectRule& tools, SyntaxOptions syntax);

    /// Adds `<function=name><parameter=key>value</parameter>...</function>` for one of the properties of `tools`.
    void add_xml_call(const ObjectRule& tools, bool lenient);

    /// Sets `next`, which must not be `*this`, to the matcher after `byte`. Returns false if `byte` is rejected.
    /// Throws ConstraintLimitError beyond `max_states` or `max_depth`.
    bool consume_byte(char byte, Matcher& next) const;

    /// Returns whether the input may end here.
    bool is_complete() const;

    /// Returns whether an XML call without its last `</parameter>` is complete if the block's end delimiter follows.
    bool awaits_block_end() const;

    size_t count_states() const;
    void clear();

    /// Returns whether any parse state is inside a string.
    bool is_in_string() const;

    /// Returns whether any parse state is next to an XML tag, where templates write a newline.
    bool expects_newline() const;

    /// Removes the parse states that are at a character boundary inside a string, and returns their value prefixes. In
    /// such a state, text without quotes, backslashes and control characters is valid exactly if the prefix accepts it,
    /// unless its first non-space byte satisfies `can_follow_string`.
    std::vector<StringPrefix> extract_open_strings();

    /// Returns whether any sequence of ASCII name bytes may follow, as in a call that accepts undeclared arguments.
    bool accepts_any_name() const;

    /// Equal matchers accept the same suffixes; the converse does not hold.
    bool operator==(const Matcher& other) const;

    struct ParseState;

private:
    std::vector<ParseState> states_;
};

}  // namespace runnel::grammar
