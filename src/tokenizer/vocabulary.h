#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace runnel {

enum class TokenKind : uint8_t { Normal, Added, Control, Unused };

/// Appends `encoded` to `bytes`, reversing GPT-2's byte-to-Unicode mapping, which normal tokens and merges use. If
/// `encoded` has a character outside that mapping, it is appended unchanged.
void append_byte_decoded(std::string& bytes, std::string_view encoded);

/// Maps token ids to their bytes and kind, and the bytes of normal tokens to their ids.
class Vocabulary {
public:
    /// `types` holds one GGUF token type per token, or is empty.
    Vocabulary(std::span<const std::string_view> tokens, std::span<const int64_t> types);

    int size() const { return static_cast<int>(kinds_.size()); }
    TokenKind get_kind(TokenId token) const { return token >= 0 && token < size() ? kinds_[token] : TokenKind::Unused; }

    /// `token` must be in [0, size()).
    std::string_view get_piece(TokenId token) const {
        return {bytes_.data() + offsets_[token], offsets_[token + 1] - offsets_[token]};
    }

    std::optional<TokenId> find_normal_token(std::string_view piece) const;

private:
    struct Slot {
        uint32_t hash = 0;
        TokenId token = no_token;
    };

    /// Returns the index of the slot that holds `piece`, or of the empty slot where it would be inserted.
    size_t find_slot(std::string_view piece, uint32_t hash) const;

    std::string bytes_;
    std::vector<uint32_t> offsets_;  ///< size() + 1 offsets into bytes_
    std::vector<TokenKind> kinds_;
    std::vector<Slot> slots_;  ///< open addressing, which avoids one allocation per token at startup
};

}  // namespace runnel
