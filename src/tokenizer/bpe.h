#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "tokenizer/vocabulary.h"

namespace runnel {

/// Byte-pair encoding of one word. Starting from single bytes, merges the adjacent pair with the lowest rank, leftmost
/// first, until no pair has a merge. The running time is linear in the word's length.
class Bpe {
public:
    /// Buffers that a caller reuses across words.
    class Scratch {
        friend Bpe;

        /// A byte range that has been merged into one token, stored at the index of its first byte.
        struct Symbol {
            TokenId token;
            int previous;
            int end;
            int rank;        ///< rank of the merge with the next symbol, or -1
            TokenId merged;  ///< the token that this merge produces
        };
        std::vector<Symbol> symbols_;
        std::vector<uint64_t> queue_;  ///< min-heap of rank << 32 | index
    };

    /// Each entry of `merges` is "left right". With `ignore_merges`, a word that is itself a token is encoded as that
    /// token. `vocabulary` must outlive this object.
    Bpe(const Vocabulary& vocabulary, std::span<const std::string_view> merges, bool ignore_merges);

    void encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& out) const;

private:
    /// Merges are indexed by the token that they produce, which needs one lookup per merge at startup instead of three.
    struct Merge {
        int left_size;
        int next_rank;  ///< rank of the next merge that produces the same token, or -1
    };

    void merge_in_windows(std::string_view word, Scratch& scratch, std::vector<TokenId>& out) const;
    void apply_merges(std::string_view word, Scratch& scratch, std::vector<TokenId>& out) const;
    void enqueue_pair(std::string_view word, int left, Scratch& scratch) const;

    const Vocabulary& vocabulary_;
    bool ignore_merges_;
    std::array<TokenId, 256> byte_tokens_{};  ///< -1 for a byte without a token
    std::vector<Merge> merges_;               ///< indexed by rank
    std::vector<int> first_rank_;             ///< lowest rank that produces each token, or -1
};

}  // namespace runnel
