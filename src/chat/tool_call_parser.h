#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "grammar/grammar.h"

namespace runnel {

/// A complete tool call, or one fragment of a streamed call.
struct ToolCallDelta {
    std::string name;
    std::string arguments;         ///< a JSON object, as valid UTF-8
    bool is_continuation = false;  ///< `arguments` continues the previous delta
    bool is_unfinished = false;    ///< `arguments` is incomplete

    bool operator==(const ToolCallDelta&) const = default;
};

/// Appends `delta` to `calls`, or merges it into the last call if it is a continuation.
inline void append_call(std::vector<ToolCallDelta>& calls, ToolCallDelta delta) {
    if (!delta.is_continuation || calls.empty()) return calls.push_back(std::move(delta));
    calls.back().arguments += delta.arguments;
    calls.back().is_unfinished = delta.is_unfinished;
}

struct PartialCall {
    std::string_view name;
    std::string_view arguments;  ///< a prefix of the arguments' JSON, if the format's grammar accepts the call
    size_t source_bytes = 0;     ///< bytes of model output in this call
};

/// Incrementally parses one block of tool calls.
class ToolCallParser {
public:
    enum class Status { Incomplete, Complete, Malformed };

    virtual ~ToolCallParser() = default;

    /// Complete persists while only whitespace follows. Malformed is final.
    virtual Status push_byte(char byte) = 0;

    /// Returns false once the input cannot count as tool calls without delimiters.
    virtual bool may_be_undelimited_call() const = 0;

    /// Returns false once the input cannot be one JSON call of a declared tool with only `name` and `arguments`.
    virtual bool may_be_json_call() const { return false; }

    /// Returns whether the parser is inside a value in which block delimiters are literal text.
    virtual bool is_in_raw_value() const { return false; }

    /// Called where the block may end. Returns true if that completes a call whose last value is unclosed.
    virtual bool end_unclosed_value() { return false; }

    /// Returns the call in progress, or nullopt until its name is known. The next `push_byte` invalidates the result.
    virtual std::optional<PartialCall> get_partial_call() = 0;

    /// Returns the calls completed since the previous `take_calls`.
    virtual std::vector<ToolCallDelta> take_calls() = 0;
};

// `tools` must outlive the parser.

/// Returns a parser for `[name(key="value"), ...]` and its JSON equivalent.
std::unique_ptr<ToolCallParser> make_pythonic_tool_parser(std::span<const grammar::ToolSchema> tools);

/// Returns a parser for `<function=name><parameter=key>value</parameter></function>`.
std::unique_ptr<ToolCallParser> make_xml_tool_parser(std::span<const grammar::ToolSchema> tools);

}  // namespace runnel
