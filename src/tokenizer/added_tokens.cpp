#include "tokenizer/added_tokens.h"

namespace runnel {

AddedTokens::AddedTokens(const Vocabulary& vocabulary) {
    for (TokenId token = 0; token < vocabulary.size(); ++token) {
        const TokenKind kind = vocabulary.get_kind(token);
        if (kind != TokenKind::Added && kind != TokenKind::Control) continue;
        const std::string_view text = vocabulary.get_piece(token);
        int& root = roots_[static_cast<uint8_t>(text[0])];
        if (root == no_node) root = add_node(text[0], no_node);
        int node = root;
        for (const char byte : text.substr(1)) {
            int next = find_child(node, byte);
            if (next == no_node) {
                next = add_node(byte, nodes_[node].first_child);
                nodes_[node].first_child = next;
            }
            node = next;
        }
        if (nodes_[node].token >= 0) continue;
        nodes_[node].token = token;
        nodes_[node].is_special = kind == TokenKind::Control || (text.starts_with('<') && text.ends_with('>'));
    }
}

std::optional<TokenId> AddedTokens::match_longest_prefix(std::string_view text, size_t max_special_bytes) const {
    std::optional<TokenId> longest;
    int node = text.empty() ? no_node : roots_[static_cast<uint8_t>(text[0])];
    for (size_t size = 1; node != no_node; ++size) {
        const Node& current = nodes_[node];
        if (current.token >= 0 && (!current.is_special || size <= max_special_bytes)) longest = current.token;
        node = size < text.size() ? find_child(node, text[size]) : no_node;
    }
    return longest;
}

int AddedTokens::find_child(int parent, char byte) const {
    int node = nodes_[parent].first_child;
    while (node != no_node && nodes_[node].byte != byte) node = nodes_[node].next_sibling;
    return node;
}

int AddedTokens::add_node(char byte, int next_sibling) {
    nodes_.push_back({.byte = byte, .next_sibling = next_sibling});
    return static_cast<int>(nodes_.size()) - 1;
}

}  // namespace runnel
