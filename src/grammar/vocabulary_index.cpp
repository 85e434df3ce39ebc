#include "grammar/vocabulary_index.h"

#include <algorithm>
#include <map>

#include "base/utf8.h"

namespace runnel::grammar {
namespace {

/// Returns the last code point of `text`, or 0 if `text` ends with an incomplete character.
char32_t decode_last_character(std::string_view text) {
    size_t begin = text.size() - 1;
    while (begin > 0 && utf8::is_continuation(text[begin])) --begin;
    const utf8::DecodedCharacter last = utf8::decode(text.substr(begin));
    return last.is_valid ? last.code_point : 0;
}

bool is_literal_byte(char byte) {
    return static_cast<unsigned char>(byte) >= 0x20 && byte != 0x7F && byte != '"' && byte != '\'' && byte != '\\';
}

bool is_literal_text(std::string_view text) {
    const size_t first_non_space = text.find_first_not_of(' ');
    return (first_non_space == std::string_view::npos || !can_follow_string(text[first_non_space])) &&
           std::all_of(text.begin(), text.end(), is_literal_byte) && utf8::is_valid(text);
}

constexpr ByteClassMask non_ascii_class = 64;
constexpr ByteClassMask all_classes = 127;

ByteClassMask classify_byte(char byte) {
    if (!is_ascii(byte)) return non_ascii_class;
    if (is_letter(byte)) return byte >= 'a' ? 1 : 2;
    if (is_digit(byte)) return 4;
    return byte == '_' ? 8 : byte == ' ' ? 16 : 32;
}

std::vector<CodePointSet> build_literal_character_sets(std::string_view special_bytes) {
    std::vector<CodePointSet> sets;
    for (unsigned classes = 0; classes <= all_classes; ++classes) {
        CodePointSet codes;
        if (classes & non_ascii_class) codes = {{0x80, first_high_surrogate - 1}, {last_surrogate + 1, max_code_point}};
        for (char32_t code = 0; code < 0x80; ++code) {
            const auto byte = static_cast<char>(code);
            const bool is_literal = is_literal_byte(byte) && !special_bytes.contains(byte);
            if (is_literal && (classes & classify_byte(byte))) codes.push_back({code, code});
        }
        sets.push_back(merge_ranges(std::move(codes)));
    }
    return sets;
}

}  // namespace

TokenTrie::TokenTrie(std::vector<TokenText> tokens) {
    std::sort(tokens.begin(), tokens.end(), [](const TokenText& a, const TokenText& b) { return a.text < b.text; });
    std::vector<uint32_t> path;  // node indices of the previous token
    const auto close_subtrees = [&](size_t depth) {
        while (path.size() > depth) {
            Node& closed = nodes_[path.back()];
            closed.subtree_end = nodes_.size();
            path.pop_back();
            if (path.empty()) return;
            nodes_[path.back()].subtree_classes |= closed.subtree_classes | classify_byte(closed.byte);
        }
    };
    std::string_view previous;
    for (const auto& [token, text] : tokens) {
        close_subtrees(std::mismatch(text.begin(), text.end(), previous.begin(), previous.end()).first - text.begin());
        for (uint32_t depth = path.size(); depth < text.size(); ++depth) {
            path.push_back(nodes_.size());
            const auto first_token = static_cast<uint32_t>(tokens_.size());
            nodes_.push_back({0, first_token, depth, 0, decode_last_character(text.substr(0, depth + 1)), text[depth]});
        }
        tokens_.push_back(token);
        max_token_bytes_ = std::max(max_token_bytes_, text.size());
        previous = text;
    }
    close_subtrees(0);
    nodes_.push_back({0, static_cast<uint32_t>(tokens_.size())});
}

size_t TokenTrie::mark_tokens(const StringPrefix& start, std::span<uint8_t> allowed) const {
    size_t visited_count = 0;
    const auto enter = [&visited_count](const StringPrefix& from, const Node& node, StringPrefix& to) {
        ++visited_count;
        to = from;
        return node.code != 0 ? to.push_character(node.code) : to.can_accept({0x80, max_code_point});
    };
    traverse(start, enter, never_accepts_all, allowed);
    return visited_count;
}

void TokenTrie::mark_all(std::span<uint8_t> allowed) const {
    for (const TokenId token : tokens_) allowed[token] = 1;
}

VocabularyIndex::VocabularyIndex(std::span<const TokenText> tokens, size_t vocabulary_size,
                                 std::string_view special_bytes)
    : lengths_(vocabulary_size, no_limit), literal_characters_(build_literal_character_sets(special_bytes)) {
    std::vector<TokenText> names, spaced_names, other_literal, non_literal;
    for (const TokenText& token : tokens) {
        const std::string_view text = token.text;
        if (!is_literal_text(text) || text.find_first_of(special_bytes) != std::string_view::npos) {
            non_literal.push_back(token);
            continue;
        }
        lengths_[token.token] = text.size() - std::count_if(text.begin(), text.end(), utf8::is_continuation);
        const bool spaced = text[0] == ' ';
        const bool is_name = std::all_of(text.begin() + (spaced ? 1 : 0), text.end(),
                                         [](char byte) { return is_ascii(byte) && is_name_byte(byte); });
        (!is_name ? other_literal : spaced ? spaced_names : names).push_back(token);
    }
    names_ = TokenTrie(std::move(names));
    spaced_names_ = TokenTrie(std::move(spaced_names));
    other_literal_ = TokenTrie(std::move(other_literal));
    non_literal_ = TokenTrie(std::move(non_literal));
}

void VocabularyIndex::mark_literal_tokens(GbnfAutomaton& automaton, GbnfPosition position,
                                          std::span<uint8_t> allowed) const {
    if (automaton.accepts_any_text(position, literal_characters_[all_classes])) {
        mark_literal_tokens(StringPrefix(), allowed);
        return;
    }
    std::map<std::pair<uint32_t, ByteClassMask>, bool> cache;
    const auto accepts_all = [&](GbnfPosition from, ByteClassMask classes) {
        if (!from.partial.empty()) return false;
        const auto [entry, is_new] = cache.try_emplace({from.state, classes});
        if (is_new) entry->second = automaton.accepts_any_text(from, literal_characters_[classes]);
        return entry->second;
    };
    const auto advance = [&](GbnfPosition from, char byte, auto& to) { return automaton.consume_byte(from, byte, to); };
    for (const TokenTrie* trie : {&names_, &spaced_names_, &other_literal_}) {
        trie->mark_tokens(position, advance, allowed, accepts_all);
    }
}

size_t VocabularyIndex::mark_literal_tokens(const StringPrefix& value, std::span<uint8_t> allowed) const {
    if (!value.accepts_any_character()) {
        return names_.mark_tokens(value, allowed) + spaced_names_.mark_tokens(value, allowed) +
               other_literal_.mark_tokens(value, allowed);
    }
    const uint32_t max_length = std::min(value.get_max_remaining(), no_limit - 1);
    for (size_t token = 0; token < lengths_.size(); ++token) allowed[token] |= lengths_[token] <= max_length ? 1 : 0;
    return lengths_.size() / 16;
}

}  // namespace runnel::grammar
