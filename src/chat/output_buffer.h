#pragma once

#include <string>
#include <string_view>

#include "base/utf8.h"
#include "grammar/lexical.h"

namespace runnel {

/// The treatment of whitespace at the start of the text. A single space does not count as indentation.
enum class LeadingWhitespace { Strip, KeepIndentation, Keep };

/// Buffers the content or the reasoning. Withholds possibly trailing whitespace and incomplete UTF-8 characters.
class OutputBuffer {
public:
    explicit OutputBuffer(LeadingWhitespace leading, bool keep_trailing = false) : keep_trailing_(keep_trailing) {
        restart(leading);
    }

    /// Treats the next byte as the start of the text.
    void restart(LeadingWhitespace leading) {
        leading_ = leading;
        started_ = leading == LeadingWhitespace::Keep;
    }

    void push_byte(char byte) {
        const bool is_non_space = !grammar::is_space(byte);
        if (!started_ && is_non_space && pending_ == " ") pending_.clear();
        started_ |= is_non_space;
        pending_ += byte;
        if (leading_ == LeadingWhitespace::Strip || byte == '\n' || byte == '\r') drop_leading_spaces();
        if (is_non_space || (started_ && keep_trailing_)) ready_bytes_ = pending_.size();
    }

    void drop_leading_spaces() {
        if (!started_) pending_.resize(ready_bytes_);
    }

    std::string take_text(bool is_final) {
        std::string_view ready = std::string_view(pending_).substr(0, ready_bytes_);
        if (!is_final && ready_bytes_ == pending_.size()) ready = ready.substr(0, utf8::get_complete_size(ready));
        if (ready.empty()) return {};
        std::string text = utf8::sanitize(ready);
        ready_bytes_ -= ready.size();
        pending_.erase(0, ready.size());
        return text;
    }

private:
    LeadingWhitespace leading_ = LeadingWhitespace::Strip;
    bool keep_trailing_;
    bool started_ = false;
    std::string pending_;
    size_t ready_bytes_ = 0;  ///< buffered bytes, excluding the withheld whitespace
};

}  // namespace runnel
