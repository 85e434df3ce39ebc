#include "service/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace runnel {

size_t StopMatcher::Pattern::advance(size_t matched_length, char byte) const {
    while (matched_length == text.size() || (matched_length > 0 && text[matched_length] != byte))
        matched_length = failure_table[matched_length];
    return text[matched_length] == byte ? matched_length + 1 : 0;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stop_strings) {
    std::vector<Pattern> patterns;
    for (const std::string& text : stop_strings) {
        if (text.empty()) continue;
        Pattern pattern{text, std::vector<size_t>(text.size() + 1)};
        std::vector<size_t>& table = pattern.failure_table;
        for (size_t i = 1; i < text.size(); ++i) table[i + 1] = pattern.advance(table[i], text[i]);
        patterns.push_back(std::move(pattern));
    }
    matched_lengths_.resize(patterns.size());
    patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

std::string StopMatcher::feed(std::string_view piece) {
    const size_t piece_start = buffer_.size();
    buffer_ += piece;
    size_t match_start = buffer_.size();
    size_t partial_length = 0;
    for (size_t i = 0; i < patterns_->size(); ++i) {
        const Pattern& pattern = (*patterns_)[i];
        for (size_t end = piece_start + 1; end <= buffer_.size(); ++end) {
            matched_lengths_[i] = pattern.advance(matched_lengths_[i], buffer_[end - 1]);
            if (matched_lengths_[i] == pattern.text.size() && end - matched_lengths_[i] < match_start) {
                match_start = end - matched_lengths_[i];
                match_ = pattern.text;
            }
        }
        partial_length = std::max(partial_length, matched_lengths_[i]);
    }
    std::string released = buffer_.substr(0, match_.empty() ? buffer_.size() - partial_length : match_start);
    buffer_.erase(0, match_.empty() ? released.size() : buffer_.size());
    return released;
}

std::string StopMatcher::feed_control_token(std::string_view token) {
    if (contains(token)) match_ = token;
    return flush().append(match_.empty() ? token : "");
}

bool StopMatcher::contains(std::string_view stop) const {
    return std::ranges::contains(*patterns_, stop, &Pattern::text);
}

std::string StopMatcher::flush() {
    std::ranges::fill(matched_lengths_, 0);
    return std::exchange(buffer_, {});
}

}  // namespace runnel
