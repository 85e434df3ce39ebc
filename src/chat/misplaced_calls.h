#pragma once

#include "chat/delimiter_scanner.h"
#include "chat/output_parser.h"

// Parsers for misplaced tool calls, which count only if the output ends with them. Their text is buffered while that is
// possible. If a push function returns false, it has not consumed its argument and the buffer is ordinary text.
namespace runnel {

/// Parses tool call blocks at the end of the reasoning, if no content follows them.
class ReasoningCallParser {
public:
    /// Starts after a block's start delimiter. Both arguments must outlive the parser.
    ReasoningCallParser(const ChatFormat& format, std::span<const grammar::ToolSchema> tools);

    bool push_byte(char byte);
    bool push_delimiter(Delimiter delimiter, std::string_view text);

    /// Returns no calls if the last block is incomplete.
    std::vector<ToolCallDelta> take_calls();
    /// Returns the buffered text, including delimiters if the format treats them as text in reasoning.
    const std::string& get_text() const { return text_; }

private:
    bool end_block();

    const ChatFormat& format_;
    std::span<const grammar::ToolSchema> tools_;
    std::unique_ptr<ToolCallParser> parser_;  ///< null between blocks
    bool is_complete_ = false;
    std::vector<ToolCallDelta> calls_;
    std::string text_;
};

/// Parses content that consists of a single JSON tool call, as other model families write it.
class JsonCallParser {
public:
    /// Both arguments must outlive the parser.
    JsonCallParser(const ChatFormat& format, std::span<const grammar::ToolSchema> tools);

    bool push_byte(char byte);

    std::vector<ToolCallDelta> take_calls();
    const std::string& get_text() const { return text_; }

private:
    enum class Part { Before, Call, After };

    bool parse_byte(char byte);

    const Delimiters& delimiters_;
    std::unique_ptr<ToolCallParser> parser_;
    Part part_ = Part::Before;
    bool is_tagged_ = false;
    std::string tag_;  ///< the prefix of the start or end tag read so far
    std::string text_;
};

}  // namespace runnel
