#pragma once

#include <cstdint>

namespace runnel {

/// Tracks just enough Markdown state to distinguish code from text, without lookahead.
class MarkdownState {
public:
    void push_byte(char byte);

    /// Returns whether `next`, which must not be a backtick or tilde, would be in a fenced block or a code span.
    bool is_code(char next) const;

    /// Returns whether only whitespace has followed the last newline.
    bool is_at_line_start() const { return is_line_blank_; }

    bool operator==(const MarkdownState&) const = default;

private:
    static constexpr uint32_t min_fence_length = 3;

    void end_run(char next);

    uint32_t run_length_ = 0;    ///< consecutive `run_byte_` bytes just before this position
    uint32_t span_length_ = 0;   ///< backticks that opened the current code span, or 0
    uint32_t fence_length_ = 0;  ///< `fence_byte_` bytes that opened the current fenced block, or 0
    char run_byte_ = 0;
    char fence_byte_ = 0;
    bool run_starts_line_ = false;
    bool is_line_blank_ = true;
};

}  // namespace runnel
