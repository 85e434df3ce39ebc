#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "tokenizer/vocabulary.h"

namespace runnel {

/// A trie of the added tokens, which are matched in the text before BPE runs.
class AddedTokens {
public:
    explicit AddedTokens(const Vocabulary& vocabulary);

    /// Returns the longest token that `text` starts with, ignoring special tokens longer than `max_special_bytes`.
    std::optional<TokenId> match_longest_prefix(std::string_view text, size_t max_special_bytes) const;

private:
    static constexpr int no_node = 0;  ///< node 0 is unused

    struct Node {
        char byte = 0;
        bool is_special = false;
        TokenId token = no_token;  ///< the token that ends at this node
        int first_child = no_node;
        int next_sibling = no_node;
    };

    int find_child(int parent, char byte) const;
    int add_node(char byte, int next_sibling);

    std::array<int, 256> roots_{};  ///< indexed by first byte
    std::vector<Node> nodes_{1};
};

}  // namespace runnel
