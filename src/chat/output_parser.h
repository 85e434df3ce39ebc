#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/tool_call_parser.h"

namespace runnel {

class ChatFormat;

/// Selects where the text between <think> and </think> is returned.
enum class ReasoningFormat {
    None,            ///< in the content, with its tags
    Deepseek,        ///< in the reasoning field
    DeepseekLegacy,  ///< in both
};

struct OutputParserOptions {
    /// Must outlive the parser. If empty, as for `tool_choice: "none"`, tool call blocks become content.
    std::span<const grammar::ToolSchema> tools;
    bool single_call = false;        ///< calls after the first are dropped
    bool in_reasoning = false;       ///< the prompt ends inside an open <think>
    bool after_reasoning = false;    ///< the prompt ends with </think>, so another one in the output is unmatched
    bool continues_prefill = false;  ///< leading whitespace is kept, and a leading <think> is text
    ReasoningFormat reasoning_format = ReasoningFormat::Deepseek;
    bool expects_json = false;  ///< a schema constrains the content, so it is never parsed as a JSON call
    bool is_verbatim = false;   ///< GBNF constrains the content, so whitespace and call delimiters are kept
    /// Streams long calls as deltas; a truncated call stays unfinished. The tool grammar must constrain the output.
    bool streams_calls = false;
};

/// Newly parsed output, as valid UTF-8. Send the fields in declaration order, but a call continuation first.
struct OutputDelta {
    std::string reasoning;
    std::string content;
    std::vector<ToolCallDelta> calls;

    bool empty() const { return reasoning.empty() && content.empty() && calls.empty(); }
    bool operator==(const OutputDelta&) const = default;

    /// Appends a later delta. The sum of all deltas is the complete output.
    OutputDelta& operator+=(const OutputDelta& later);
};

/// Incrementally splits model output into reasoning, content and tool calls, in linear time. The sum of the deltas does
/// not depend on chunk boundaries, no delta is retracted, and no input causes an error.
/// The one exception: the text before an unmatched </think> is reasoning only if none of it has been returned yet.
class OutputParser {
public:
    OutputParser(const ChatFormat& format, OutputParserOptions options);
    OutputParser(OutputParser&&) noexcept;
    OutputParser& operator=(OutputParser&&) noexcept;
    ~OutputParser();

    /// Parses the text of the next token, even a control token. Ignores input after the optional end-of-turn token.
    OutputDelta feed(std::string_view bytes);

    /// Flushes the buffered output. Must be called exactly once, last. `turn_ended` is false if a limit ended the turn.
    OutputDelta finish(bool turn_ended = true);

private:
    class Impl;
    std::unique_ptr<Impl> impl_;
};

}  // namespace runnel
