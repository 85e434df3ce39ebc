#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace runnel {

/// Finds stop strings in streamed text and buffers any suffix that could start one. Uses Knuth-Morris-Pratt: amortized
/// constant time per byte and stop string. Copies share the tables.
class StopMatcher {
public:
    explicit StopMatcher(const std::vector<std::string>& stop_strings);  ///< ignores empty strings

    /// Returns the text that is now known to precede any stop string. If several stop strings end in `piece`, the one
    /// that starts first matches. Must not be called after a match.
    std::string feed(std::string_view piece);

    /// Returns the buffered text, followed by `token` unless it equals a stop string. A control token matches only in
    /// full, and no match can extend into or across it.
    std::string feed_control_token(std::string_view token);

    bool contains(std::string_view stop) const;

    std::string flush();  ///< returns and clears the buffered text

    /// Returns the matched stop string, or an empty string.
    const std::string& get_match() const { return match_; }

private:
    struct Pattern {
        std::string text;
        std::vector<size_t> failure_table;  ///< per prefix length, the longest proper prefix that is also a suffix

        size_t advance(size_t matched_length, char byte) const;
    };

    std::shared_ptr<const std::vector<Pattern>> patterns_;
    std::vector<size_t> matched_lengths_;  ///< per pattern, the length of its prefix that ends the text
    std::string buffer_;
    std::string match_;
};

}  // namespace runnel
