#include "tokenizer/vocabulary.h"

#include <array>
#include <bit>

#include "base/error.h"
#include "formats/token_types.h"

namespace runnel {
namespace {

/// Maps a code point to the byte that it encodes, or -1. Printable Latin-1 characters encode themselves, and code
/// points from U+0100 on encode the other 68 bytes in order.
constexpr auto unicode_to_byte = [] {
    std::array<int16_t, 256 + 68> table{};
    table.fill(-1);
    size_t next_code_point = 256;
    for (int16_t byte = 0; byte < 256; ++byte) {
        const bool is_printable = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173);
        table[is_printable ? byte : next_code_point++] = byte;
    }
    return table;
}();

bool has_control_syntax(std::string_view text) {
    return text == "<image>" || (text.size() > 4 && text.starts_with("<|") && text.ends_with("|>"));
}

TokenKind to_token_kind(int64_t type, std::string_view text) {
    switch (type) {
        case token_types::unknown:
        case token_types::control:
            return TokenKind::Control;
        case token_types::user_defined:
            return has_control_syntax(text) ? TokenKind::Control : TokenKind::Added;
        case token_types::unused:
            return TokenKind::Unused;
        default:
            return TokenKind::Normal;
    }
}

uint32_t hash_piece(std::string_view piece) {
    return static_cast<uint32_t>(std::hash<std::string_view>{}(piece));
}

}  // namespace

void append_byte_decoded(std::string& bytes, std::string_view encoded) {
    const size_t start = bytes.size();
    for (size_t i = 0; i < encoded.size(); ++i) {
        size_t code_point = static_cast<uint8_t>(encoded[i]);
        if (code_point >= 0x80) {  // the mapping has only one- and two-byte UTF-8 characters
            const bool is_two_bytes = code_point >> 5 == 0b110 && i + 1 < encoded.size();
            code_point = is_two_bytes ? (code_point & 0x1F) << 6 | (encoded[++i] & 0x3F) : unicode_to_byte.size();
        }
        if (code_point >= unicode_to_byte.size() || unicode_to_byte[code_point] < 0) {
            bytes.resize(start);
            bytes += encoded;
            return;
        }
        bytes += static_cast<char>(unicode_to_byte[code_point]);
    }
}

Vocabulary::Vocabulary(std::span<const std::string_view> tokens, std::span<const int64_t> types) {
    if (tokens.empty()) throw_error("tokenizer.ggml.tokens: expected a list of tokens, got an empty one");
    if (!types.empty() && types.size() != tokens.size()) {
        throw_error("tokenizer.ggml.token_type: expected {} entries, one per token, got {}", tokens.size(),
                    types.size());
    }
    kinds_.reserve(tokens.size());
    offsets_.reserve(tokens.size() + 1);
    offsets_.push_back(0);
    for (size_t id = 0; id < tokens.size(); ++id) {
        const std::string_view text = tokens[id];
        TokenKind kind = has_control_syntax(text) ? TokenKind::Control : TokenKind::Normal;
        if (!types.empty()) kind = to_token_kind(types[id], text);
        if (text.empty()) kind = TokenKind::Unused;

        if (kind == TokenKind::Normal) {
            append_byte_decoded(bytes_, text);
        } else if (kind != TokenKind::Unused) {
            bytes_ += text;
        }
        if (bytes_.size() > INT32_MAX) throw_error("tokenizer.ggml.tokens: more than 2 GiB of text");
        kinds_.push_back(kind);
        offsets_.push_back(static_cast<uint32_t>(bytes_.size()));
    }

    slots_.resize(std::bit_ceil(2 * tokens.size()));
    for (TokenId token = 0; token < size(); ++token) {
        if (kinds_[token] != TokenKind::Normal) continue;
        const uint32_t hash = hash_piece(get_piece(token));
        Slot& slot = slots_[find_slot(get_piece(token), hash)];
        if (slot.token < 0) slot = {hash, token};
    }
}

std::optional<TokenId> Vocabulary::find_normal_token(std::string_view piece) const {
    const TokenId token = slots_[find_slot(piece, hash_piece(piece))].token;
    return token < 0 ? std::nullopt : std::optional(token);
}

size_t Vocabulary::find_slot(std::string_view piece, uint32_t hash) const {
    const size_t mask = slots_.size() - 1;
    for (size_t index = hash & mask;; index = (index + 1) & mask) {
        const Slot& slot = slots_[index];
        if (slot.token < 0 || (slot.hash == hash && get_piece(slot.token) == piece)) return index;
    }
}

}  // namespace runnel
