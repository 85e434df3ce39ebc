#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "base/file.h"
#include "base/token.h"

namespace runnel {

/// Reads the logprobs that llama-perplexity writes for --kl-divergence-base. The layout is "_logits_"; the chunk size,
/// vocabulary size and chunk count as int32; all tokens; and per scored position a float scale, a float minimum and one
/// uint16 code per token, padded to an even count. Each logprob is scale * code + minimum.
class ReferenceLogits {
public:
    explicit ReferenceLogits(const std::filesystem::path& path);

    int get_chunk_size() const { return chunk_size_; }
    int get_vocab_size() const { return vocab_size_; }
    const std::vector<TokenId>& get_tokens() const { return tokens_; }

    /// Returns the logprobs of scored position `index`, counted across all chunks.
    std::vector<float> read_logprobs(int64_t index) const;

private:
    uint64_t get_row_bytes() const;

    InputFile file_;
    int chunk_size_ = 0;
    int vocab_size_ = 0;
    std::vector<TokenId> tokens_;
};

/// As in llama-perplexity, the first half of a chunk is context only, and the last position is not scored.
constexpr int get_first_scored_position(int chunk_size) {
    return chunk_size / 2;
}

constexpr int count_scored_positions(int chunk_size) {
    return chunk_size - 1 - get_first_scored_position(chunk_size);
}

}  // namespace runnel
