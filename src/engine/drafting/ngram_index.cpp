#include "engine/drafting/ngram_index.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

namespace runnel {

void NgramIndex::index_tokens(std::span<const TokenId> tokens) {
    constexpr size_t min_buckets = 1024;
    if (tokens.size() > bucket_heads_.size()) {
        previous_.assign(1, no_position);
        bucket_heads_.assign(std::max(std::bit_ceil(tokens.size() + 1), min_buckets), no_position);
    }
    for (size_t end = previous_.size(); end < tokens.size(); ++end) {
        const uint64_t pair = static_cast<uint64_t>(tokens[end - 1]) << 32 | static_cast<uint32_t>(tokens[end]);
        const size_t bucket = pair * 0x9E3779B97F4A7C15 >> (64 - std::countr_zero(bucket_heads_.size()));
        previous_.push_back(std::exchange(bucket_heads_[bucket], static_cast<int>(end)));
    }
}

NgramIndex::Match NgramIndex::find_match(std::span<const TokenId> tokens) {
    constexpr int max_candidates = 64;
    if (tokens.size() < 2) return {};
    index_tokens(tokens);
    Match best;
    const int last = static_cast<int>(tokens.size()) - 1;
    for (int end = previous_[last], i = 0; end != no_position && i < max_candidates; end = previous_[end], ++i) {
        int length = 0;
        while (length < max_match_length && length <= end && tokens[end - length] == tokens[last - length]) ++length;
        if (length >= 2 && length > best.length) best = {length, end + 1};
    }
    return best;
}

}  // namespace runnel
