#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "chat/chat_format.h"

namespace runnel {

/// The delimiters that are significant in model output. A block contains tool calls.
enum class Delimiter : uint8_t { ThinkStart, ThinkEnd, BlockStart, BlockEnd, TurnEnd };

/// Indexed by Delimiter.
using DelimiterTexts = std::array<std::string_view, 5>;

/// One bit per Delimiter.
using DelimiterMask = unsigned;

constexpr DelimiterMask to_mask(Delimiter delimiter) {
    return 1U << static_cast<unsigned>(delimiter);
}

inline DelimiterTexts get_delimiter_texts(const ChatFormat& format) {
    const Delimiters& texts = format.get_delimiters();
    return {texts.think_start, texts.think_end, texts.calls_start, texts.calls_end, texts.turn_end};
}

/// Finds delimiters in a byte stream. Each delimiter must contain '<' only as its first byte.
class DelimiterScanner {
public:
    /// Returns the delimiter that `byte` completes, if any.
    std::optional<Delimiter> push_byte(char byte, const DelimiterTexts& texts) {
        if (byte == '<') {
            candidates_ = (1U << texts.size()) - 1;
            size_ = 1;
            return std::nullopt;
        }
        if (size_ == 0) return std::nullopt;
        for (unsigned i = 0; i < texts.size(); ++i) {
            if ((candidates_ >> i & 1U) == 0) continue;
            if (texts[i][size_] != byte) {
                candidates_ &= ~(1U << i);
            } else if (texts[i].size() == size_ + 1) {
                *this = {};
                return static_cast<Delimiter>(i);
            }
        }
        size_ = candidates_ != 0 ? size_ + 1 : 0;
        return std::nullopt;
    }

    /// Returns the number of trailing input bytes that form a prefix of a delimiter.
    unsigned size() const { return size_; }

    /// Returns the delimiters that start with that prefix.
    DelimiterMask get_candidates() const { return candidates_; }

    bool operator==(const DelimiterScanner&) const = default;

private:
    DelimiterMask candidates_ = 0;
    unsigned size_ = 0;
};

}  // namespace runnel
