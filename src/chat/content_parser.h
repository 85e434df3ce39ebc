#pragma once

#include <optional>
#include <utility>

#include "chat/delimiter_scanner.h"
#include "chat/markdown_state.h"
#include "chat/output_buffer.h"
#include "chat/output_parser.h"

namespace runnel {

/// Parses the output after any reasoning into text, delimited tool call blocks and undelimited tool calls.
class ContentParser {
public:
    /// All three arguments must outlive the parser.
    ContentParser(const ChatFormat& format, const OutputParserOptions& options, OutputBuffer& content)
        : format_(format), options_(options), content_(content) {}

    void push_byte(char byte);

    /// Returns whether a tag at the current position would be outside code and outside any unfinished call.
    bool is_in_ordinary_text() const;

    /// Closes an XML value that has no end tag. Call it at the end of the turn, and before `is_literal_here`.
    void end_unclosed_value();

    /// Returns whether the block delimiter `delimiter` is ordinary text at the current position.
    bool is_literal_here(Delimiter delimiter) const;
    void start_block();
    void end_block();
    void finish();

    /// Appends `calls` to the result. OutputParser also passes the misplaced calls that it finds.
    void add_calls(std::vector<ToolCallDelta> calls);
    std::vector<ToolCallDelta> take_calls() { return std::exchange(calls_, {}); }

private:
    struct Block {
        std::unique_ptr<ToolCallParser> parser;  ///< null if the block is treated as content
        std::string text;
        bool is_complete = false;
        bool may_stream = false;
        bool is_streamed = false;  ///< part of the block was sent as a call, so it cannot become content
        size_t sent_bytes = 0;     ///< argument bytes already sent for the unfinished call
    };

    /// Buffered text that may be undelimited tool calls, or a repetition of the previous block.
    struct Candidate {
        std::unique_ptr<ToolCallParser> parser;
        size_t begin = 0;           ///< offset in `buffer_`
        std::optional<size_t> end;  ///< set once the calls are complete
    };

    /// An undelimited XML call must start a line, and is never a link or a repetition of the previous block.
    bool has_xml_calls() const { return format_.has_literal_call_delimiters(); }

    void emit_text(char byte);

    void push_to_block(char byte);
    void stream_block();
    void flush_block_calls();
    void drop_trailing_delimiter();
    void abandon_block();

    void scan_text();
    bool may_start_candidate(char byte) const;
    void push_to_candidate(char byte);
    void resolve_candidate(bool at_output_end);
    void resolve_all_candidates(bool at_output_end);

    const ChatFormat& format_;
    const OutputParserOptions& options_;
    OutputBuffer& content_;
    std::vector<ToolCallDelta> calls_;
    bool has_call_ = false;
    MarkdownState markdown_;  ///< state after the last byte of content

    std::optional<Block> block_;
    bool after_block_ = false;  ///< only whitespace has followed the last valid block

    std::string buffer_;  ///< empty unless there is a candidate
    size_t cursor_ = 0;
    size_t search_start_ = 0;
    int64_t backtrack_budget_ = 0;
    std::optional<Candidate> candidate_;
};

}  // namespace runnel
