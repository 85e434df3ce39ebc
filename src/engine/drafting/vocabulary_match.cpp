#include "engine/drafting/vocabulary_match.h"

#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "tokenizer/vocabulary.h"

namespace runnel {
namespace {

Vocabulary read_vocabulary(const Metadata& metadata) {
    return {metadata.get<std::vector<std::string_view>>("tokenizer.ggml.tokens"),
            metadata.find<std::vector<int64_t>>("tokenizer.ggml.token_type").value_or(std::vector<int64_t>())};
}

/// Also matches "[PAD<id>]", because some converters do not mark padding tokens as unused.
bool is_padding(const Vocabulary& vocab, TokenId token) {
    if (vocab.get_kind(token) == TokenKind::Unused) return true;
    return vocab.get_piece(token).starts_with("[PAD") && vocab.get_piece(token) == std::format("[PAD{}]", token);
}

bool is_reserved(const Vocabulary& vocab, TokenId token) {
    return is_padding(vocab, token) ||
           (vocab.get_kind(token) != TokenKind::Normal && vocab.get_piece(token).contains("reserved"));
}

bool is_normal(const Vocabulary& vocab, TokenId token) {
    return vocab.get_kind(token) == TokenKind::Normal && !is_padding(vocab, token);
}

bool is_compatible_token(TokenId token, const Vocabulary& a, const Vocabulary& b) {
    if (!is_padding(a, token) && !is_padding(b, token) && a.get_piece(token) == b.get_piece(token)) return true;
    return (is_reserved(a, token) && !is_normal(b, token)) || (is_reserved(b, token) && !is_normal(a, token));
}

std::string format_token(const Vocabulary& vocab, TokenId token) {
    return is_padding(vocab, token) ? "missing" : dump_json(Json(vocab.get_piece(token)));
}

}  // namespace

void check_same_vocabulary(const Metadata& draft, const Metadata& target) {
    const Vocabulary draft_vocab = read_vocabulary(draft);
    const Vocabulary target_vocab = read_vocabulary(target);
    for (TokenId token = 0; token < std::max(draft_vocab.size(), target_vocab.size()); ++token) {
        if (is_compatible_token(token, draft_vocab, target_vocab)) continue;
        throw_error(
            "the draft model's vocabulary does not match the model's: token {} is {} in the draft and {} in the model",
            token, format_token(draft_vocab, token), format_token(target_vocab, token));
    }
}

}  // namespace runnel
