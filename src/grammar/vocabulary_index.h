#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "grammar/gbnf_automaton.h"
#include "grammar/string_rule.h"

namespace runnel::grammar {

struct TokenText {
    TokenId token = 0;
    std::string_view text;  ///< not empty
};

/// One bit each for lowercase letters, uppercase letters, digits, '_', space, other ASCII and non-ASCII bytes.
using ByteClassMask = uint8_t;

inline constexpr auto never_accepts_all = [](const auto& /*state*/, ByteClassMask /*classes*/) { return false; };

/// A byte trie of tokens, stored in preorder so that a traversal reads memory sequentially and can skip a subtree.
class TokenTrie {
public:
    TokenTrie() = default;
    explicit TokenTrie(std::vector<TokenText> tokens);

    /// Sets `allowed[token]` for each token whose bytes are all accepted from `start`. `advance(from, byte, to)` must
    /// set `to` and return true if `byte` may follow `from`.
    /// A subtree is marked unvisited if `accepts_all(state, classes)` says that any bytes of its classes may follow.
    template <typename State, typename Advance, typename AcceptsAll = decltype(never_accepts_all)>
    void mark_tokens(const State& start, const Advance& advance, std::span<uint8_t> allowed,
                     const AcceptsAll& accepts_all = {}) const {
        const auto enter = [&](const State& from, const Node& node, State& to) { return advance(from, node.byte, to); };
        traverse(start, enter, accepts_all, allowed);
    }

    /// Marks the tokens that can extend `start`; they must be valid UTF-8 without U+0000. Returns the nodes visited.
    size_t mark_tokens(const StringPrefix& start, std::span<uint8_t> allowed) const;

    void mark_all(std::span<uint8_t> allowed) const;

private:
    struct Node {
        uint32_t subtree_end = 0;  ///< index of the first node after the subtree
        uint32_t first_token = 0;  ///< tokens_[first_token, next node's first_token) end at this node
        uint32_t depth : 24 = 0;
        ByteClassMask subtree_classes = 0;
        char32_t code : 24 = 0;  ///< the character that `byte` completes, or 0
        char byte = 0;
    };

    template <typename State, typename Enter, typename AcceptsAll>
    void traverse(const State& start, const Enter& enter, const AcceptsAll& accepts_all,
                  std::span<uint8_t> allowed) const {
        constexpr size_t min_subtree_nodes = 8;  // smaller subtrees are cheaper to visit than to test
        std::vector<State> path(max_token_bytes_ + 1);
        path[0] = start;
        for (size_t i = 0; i + 1 < nodes_.size();) {
            const Node& node = nodes_[i];
            if (!enter(path[node.depth], node, path[node.depth + 1])) {
                i = node.subtree_end;
                continue;
            }
            const bool is_large = node.subtree_end - i >= min_subtree_nodes;
            i = is_large && accepts_all(path[node.depth + 1], node.subtree_classes) ? node.subtree_end : i + 1;
            for (uint32_t t = node.first_token; t < nodes_[i].first_token; ++t) allowed[tokens_[t]] = 1;
        }
    }

    std::vector<Node> nodes_;  ///< ends with a sentinel that supplies `first_token`
    std::vector<TokenId> tokens_;
    size_t max_token_bytes_ = 0;
};

/// The vocabulary, partitioned so that token masks are cheap inside strings, where nearly every token is allowed.
/// A literal token consists of complete characters with no special meaning in a string (see
/// Matcher::extract_open_strings). Whether it is allowed there depends only on the string's value, usually its length.
class VocabularyIndex {
public:
    /// A token that contains one of `special_bytes` is not literal. Token ids must be less than `vocabulary_size`.
    VocabularyIndex(std::span<const TokenText> tokens, size_t vocabulary_size, std::string_view special_bytes);

    /// These three tries partition the literal tokens: ASCII name bytes, a space plus ASCII name bytes, and the rest.
    const TokenTrie& get_name_trie() const { return names_; }
    const TokenTrie& get_spaced_name_trie() const { return spaced_names_; }
    const TokenTrie& get_other_literal_trie() const { return other_literal_; }

    const TokenTrie& get_non_literal_trie() const { return non_literal_; }

    /// Sets `allowed[token]` for each literal token that can extend `value`. Returns the work done, in trie nodes.
    size_t mark_literal_tokens(const StringPrefix& value, std::span<uint8_t> allowed) const;

    /// Sets `allowed[token]` for each literal token that `automaton` accepts at `position`.
    void mark_literal_tokens(GbnfAutomaton& automaton, GbnfPosition position, std::span<uint8_t> allowed) const;

private:
    TokenTrie names_;
    TokenTrie spaced_names_;
    TokenTrie other_literal_;
    TokenTrie non_literal_;
    std::vector<uint32_t> lengths_;                 ///< characters per literal token; `no_limit` for other tokens
    std::vector<CodePointSet> literal_characters_;  ///< indexed by ByteClassMask
};

}  // namespace runnel::grammar
