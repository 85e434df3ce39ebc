#pragma once

#include "chat/delimiter_scanner.h"
#include "grammar/lexical.h"

namespace runnel {

/// Tracks the reasoning block by the same rules as OutputParser, cheaply enough for the engine thread.
class ReasoningTracker {
public:
    /// Creates a tracker for output without reasoning.
    ReasoningTracker() = default;
    ReasoningTracker(const ChatFormat& format, bool in_reasoning, bool may_reason)
        : texts_(get_delimiter_texts(format)),
          phase_(in_reasoning ? Phase::Reasoning
                 : may_reason ? Phase::Start
                              : Phase::Content) {}

    /// Returns how many leading bytes of `token` belong to the reasoning, including delimiters and trailing newlines.
    size_t push_token(std::string_view token) {
        size_t size = 0;
        for (size_t i = 0; i < token.size() && phase_ != Phase::Content; ++i) {
            if (push_byte(token[i])) size = i + 1;
        }
        return size;
    }

    bool is_in_reasoning() const { return phase_ == Phase::Reasoning || phase_ == Phase::TrailingNewlines; }

private:
    enum class Phase { Start, Reasoning, TrailingNewlines, Content };

    bool push_byte(char byte) {
        const unsigned prefix_size = scanner_.size();
        const std::optional<Delimiter> delimiter = scanner_.push_byte(byte, texts_);
        if (phase_ == Phase::Reasoning) {
            if (delimiter == Delimiter::ThinkEnd) phase_ = Phase::TrailingNewlines;
            return true;
        }
        if (phase_ == Phase::Start && delimiter == Delimiter::ThinkStart) phase_ = Phase::Reasoning;
        const bool may_open = scanner_.size() == prefix_size + 1 || (prefix_size == 0 && grammar::is_space(byte));
        if (phase_ == Phase::Start && !may_open) phase_ = Phase::Content;
        if (phase_ == Phase::TrailingNewlines && byte != '\n') phase_ = Phase::Content;
        return is_in_reasoning();
    }

    DelimiterTexts texts_;
    DelimiterScanner scanner_;
    Phase phase_ = Phase::Content;
};

}  // namespace runnel
