#pragma once

#include <span>
#include <vector>

#include "base/token.h"

namespace runnel {

/// Finds earlier occurrences of the suffix of a growing token sequence.
class NgramIndex {
public:
    static constexpr int max_match_length = 32;

    struct Match {
        int length = 0;         ///< 0, or from 2 to max_match_length
        int next_position = 0;  ///< the position after the earlier occurrence
    };

    /// Returns the longest match; ties go to the latest. `tokens` must extend the tokens of the previous call.
    Match find_match(std::span<const TokenId> tokens);

private:
    static constexpr int no_position = 0;  // no token pair ends at position 0

    void index_tokens(std::span<const TokenId> tokens);

    // Hash chains of the end positions of token pairs, latest first.
    std::vector<int> bucket_heads_;  ///< indexed by hash; the size is a power of two
    std::vector<int> previous_;      ///< indexed by position
};

}  // namespace runnel
