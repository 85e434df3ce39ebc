#include "chat/markdown_state.h"

#include "grammar/lexical.h"

namespace runnel {
void MarkdownState::push_byte(char byte) {
    if (run_length_ > 0 && byte != run_byte_) end_run(byte);
    if (byte == '`' || byte == '~') {
        if (run_length_++ == 0) run_starts_line_ = is_line_blank_;
        run_byte_ = byte;
    }
    if (byte == '\n' && span_length_ > 0) {
        // Enough unclosed backticks at the end of a line open a fenced block; fewer are text.
        if (span_length_ >= min_fence_length) {
            fence_length_ = span_length_;
            fence_byte_ = '`';
        }
        span_length_ = 0;
    }
    is_line_blank_ = byte == '\n' || (is_line_blank_ && grammar::is_space(byte));
}

bool MarkdownState::is_code(char next) const {
    MarkdownState after = *this;
    after.push_byte(next);
    return after.span_length_ > 0 || after.fence_length_ > 0;
}

void MarkdownState::end_run(char next) {
    if (fence_length_ > 0) {
        const bool matches_fence = run_byte_ == fence_byte_ && run_length_ >= fence_length_;
        if (matches_fence && run_starts_line_ && grammar::is_space(next)) fence_length_ = 0;
    } else if (run_byte_ == '`') {
        span_length_ = span_length_ == 0 ? run_length_ : span_length_ == run_length_ ? 0 : span_length_;
    } else if (run_starts_line_ && run_length_ >= min_fence_length) {
        fence_length_ = run_length_;
        fence_byte_ = run_byte_;
    }
    run_length_ = 0;
}

}  // namespace runnel
