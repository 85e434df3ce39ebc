#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace runnel {

class Metadata;

/// A byte-level BPE tokenizer. It is immutable and thread-safe, and copies share the tables. Any bytes, valid UTF-8 or
/// not, round-trip through encode and decode, except that a byte without a token is dropped, as in Hugging Face.
///
/// Control tokens are the added tokens that the file marks as control, plus `<image>` and those of the form `<|...|>`.
/// Special tokens are the control tokens and all other added tokens of the form `<...>`, such as `<think>`. They
/// delimit the parts of a prompt, so literal text must not produce them. Other added tokens are matched everywhere.
class Tokenizer {
public:
    /// Reads the `tokenizer.ggml.*` keys. Keeps no reference to `metadata`.
    explicit Tokenizer(const Metadata& metadata);

    /// Returns the number of token ids, including unused ones. A model may have more logits than this.
    int size() const;
    size_t get_max_piece_bytes() const { return max_piece_bytes_; }

    /// Encodes `text` without adding BOS. Special tokens are matched unless they overlap one of the `literal_ranges`,
    /// which must be sorted and disjoint. The ranges have no other effect: words are not split at their boundaries.
    std::vector<TokenId> encode(std::string_view text, std::span<const ByteRange> literal_ranges = {}) const;

    /// Encodes `text` without matching special tokens.
    std::vector<TokenId> encode_literal(std::string_view text) const;

    /// Returns the bytes of `token`, which may end inside a UTF-8 character; empty for unused and out-of-range ids.
    std::string_view get_piece(TokenId token) const;

    std::string decode(std::span<const TokenId> tokens) const;

    /// Returns the token whose piece is `text`. An added token takes precedence over a normal one.
    std::optional<TokenId> find_token(std::string_view text) const;

    bool is_control(TokenId token) const;

    /// Returns whether `token` is an unused or out-of-range id.
    bool is_unused(TokenId token) const;

    /// Returns the end-of-generation tokens: EOS, EOT, and common end tokens such as `<|im_end|>`.
    std::span<const TokenId> get_eog_tokens() const { return eog_tokens_; }
    bool is_eog(TokenId token) const { return std::ranges::contains(eog_tokens_, token); }

    std::optional<TokenId> get_bos() const { return bos_; }
    std::optional<TokenId> get_eos() const { return eos_; }

    /// Returns whether a raw prompt should start with BOS. If true, get_bos() has a value.
    bool should_add_bos() const { return should_add_bos_; }
    /// Prepends BOS to `tokens` if should_add_bos() is true and the first token is not BOS.
    void add_bos(std::vector<TokenId>& tokens) const;

private:
    struct Tables;
    std::shared_ptr<const Tables> tables_;
    std::optional<TokenId> bos_;
    std::optional<TokenId> eos_;
    bool should_add_bos_ = false;
    std::vector<TokenId> eog_tokens_;
    size_t max_piece_bytes_ = 1;
};

}  // namespace runnel
