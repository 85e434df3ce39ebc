#include "tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <string>

#include "base/error.h"

namespace runnel {
namespace {

/// Looks up `piece`, trying `hint` and hint - 1 first. Merges are usually listed in the order of the tokens that they
/// produce, so this avoids the hash table's cache misses, which would dominate the startup time.
std::optional<TokenId> find_with_hint(const Vocabulary& vocabulary, std::string_view piece, TokenId hint) {
    for (const TokenId token : {hint, hint - 1}) {
        if (vocabulary.get_kind(token) == TokenKind::Normal && vocabulary.get_piece(token) == piece) return token;
    }
    return vocabulary.find_normal_token(piece);
}

}  // namespace

Bpe::Bpe(const Vocabulary& vocabulary, std::span<const std::string_view> merges, bool ignore_merges)
    : vocabulary_(vocabulary),
      ignore_merges_(ignore_merges),
      merges_(merges.size()),
      first_rank_(vocabulary.size(), -1) {
    for (size_t byte = 0; byte < byte_tokens_.size(); ++byte)
        byte_tokens_[byte] = vocabulary.find_normal_token(std::string(1, static_cast<char>(byte))).value_or(-1);
    std::string joined;
    TokenId previous_token = 0;
    for (int rank = static_cast<int>(merges.size()) - 1; rank >= 0; --rank) {
        const size_t separator = merges[rank].find(' ');
        if (separator == std::string_view::npos)
            throw_error("tokenizer.ggml.merges[{}]: expected two tokens with a space between them", rank);
        joined.clear();
        append_byte_decoded(joined, merges[rank].substr(0, separator));
        const int left_size = static_cast<int>(joined.size());
        append_byte_decoded(joined, merges[rank].substr(separator + 1));
        // A merge that produces no normal token (an added or pruned token instead) is ignored.
        if (const auto token = find_with_hint(vocabulary, joined, previous_token)) {
            merges_[rank] = {left_size, first_rank_[*token]};
            first_rank_[*token] = rank;
            previous_token = *token;
        }
    }
}

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& out) const {
    if (const auto token = ignore_merges_ ? vocabulary_.find_normal_token(word) : std::nullopt) {
        out.push_back(*token);
        return;
    }
    const auto has_no_token = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)] < 0; };
    std::string filtered;
    if (std::any_of(word.begin(), word.end(), has_no_token)) {
        filtered = word;
        std::erase_if(filtered, has_no_token);
        word = filtered;
    }
    merge_in_windows(word, scratch, out);
}

// A token sequence is the encoding of its text if and only if each adjacent pair is the encoding of its own text. A
// long word can therefore be merged in windows, each starting at a token of the previous window. If that token is
// reproduced, every adjacent pair comes from one apply_merges call and the result is exact; if not, `overlap` doubles.
void Bpe::merge_in_windows(std::string_view word, Scratch& scratch, std::vector<TokenId>& out) const {
    constexpr size_t window_bytes = 2048;
    const size_t first_index = out.size();
    apply_merges(word.substr(0, window_bytes), scratch, out);
    for (size_t offset = window_bytes; offset < word.size(); offset += window_bytes) {
        const size_t end = std::min(offset + window_bytes, word.size());
        for (size_t overlap = 4, begin = offset, kept_count = out.size();; overlap *= 2) {
            for (size_t i = 0; i < overlap && kept_count > first_index; ++i)
                begin -= vocabulary_.get_piece(out[--kept_count]).size();
            const TokenId boundary_token = out[kept_count];
            out.resize(kept_count);
            apply_merges(word.substr(begin, end - begin), scratch, out);
            if (kept_count == first_index || out[kept_count] == boundary_token) break;
        }
    }
}

void Bpe::apply_merges(std::string_view word, Scratch& scratch, std::vector<TokenId>& out) const {
    auto& symbols = scratch.symbols_;
    auto& queue = scratch.queue_;
    const int size = static_cast<int>(word.size());
    symbols.clear();
    for (int i = 0; i < size; ++i) symbols.push_back({byte_tokens_[static_cast<uint8_t>(word[i])], i - 1, i + 1, -1});
    for (int i = 0; i + 1 < size; ++i) enqueue_pair(word, i, scratch);

    while (!queue.empty()) {
        std::pop_heap(queue.begin(), queue.end(), std::greater<>());
        const auto rank = static_cast<int>(queue.back() >> 32);
        const auto index = static_cast<int>(queue.back() & UINT32_MAX);
        queue.pop_back();
        auto& left = symbols[index];
        if (left.rank != rank) continue;  // stale entry: one of the two symbols has changed

        auto& right = symbols[left.end];
        left = {left.merged, left.previous, right.end, -1};
        right.rank = -1;
        if (left.end < size) {
            symbols[left.end].previous = index;
            enqueue_pair(word, index, scratch);
        }
        if (left.previous >= 0) enqueue_pair(word, left.previous, scratch);
    }
    for (int index = 0; index < size; index = symbols[index].end) out.push_back(symbols[index].token);
}

void Bpe::enqueue_pair(std::string_view word, int left, Scratch& scratch) const {
    auto& symbol = scratch.symbols_[left];
    const auto merged = vocabulary_.find_normal_token(word.substr(left, scratch.symbols_[symbol.end].end - left));
    int rank = merged ? first_rank_[*merged] : -1;
    while (rank >= 0 && merges_[rank].left_size != symbol.end - left) rank = merges_[rank].next_rank;
    symbol.rank = rank;
    if (rank < 0) return;
    symbol.merged = *merged;
    scratch.queue_.push_back(static_cast<uint64_t>(rank) << 32 | static_cast<uint64_t>(left));
    std::push_heap(scratch.queue_.begin(), scratch.queue_.end(), std::greater<>());
}

}  // namespace runnel
