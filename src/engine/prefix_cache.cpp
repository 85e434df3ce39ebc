#include "engine/prefix_cache.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "base/arithmetic.h"

namespace runnel {

int count_common_prefix(CacheKeys a, CacheKeys b) {
    return static_cast<int>(std::mismatch(a.begin(), a.end(), b.begin(), b.end()).first - a.begin());
}

PrefixCache::PrefixCache(PagePool& pool, MemoryBudget& budget, int64_t max_evictable_bytes)
    : pool_(pool), budget_(budget), page_bytes_(pool.get_page_bytes()), max_evictable_bytes_(max_evictable_bytes) {}

PrefixCache::~PrefixCache() {
    evict(INT64_MAX);  // leaf by leaf: recursive destruction of a long chain would overflow the stack
}

PrefixCache::Match PrefixCache::match_prefix(CacheKeys keys, int lookback) {
    Match match;
    for (Node* parent = &root_; match.length < std::ssize(keys);) {
        // In sorted order, an adjacent child has the longest common prefix.
        const CacheKeys page_keys =
            keys.subspan(match.length, std::min<size_t>(keys.size() - match.length, tokens_per_page));
        const auto after = parent->children.upper_bound(page_keys);
        Node* best = nullptr;
        int length = 0;
        const auto update_best = [&](Node& node) {
            if (const int common_length = count_common_prefix(node.keys, page_keys); common_length > length) {
                best = &node;
                length = common_length;
            }
        };
        if (after != parent->children.begin()) update_best(*std::prev(after)->second);
        if (after != parent->children.end()) update_best(*after->second);
        if (best == nullptr) break;
        match.length += length;
        match.nodes.push_back(best);
        if (length < tokens_per_page) break;
        match.referenced_pages += best->ref_count > 0 ? 1 : 0;
        parent = best;
    }
    find_conv_state(match, keys, lookback);
    return match;
}

/// A state is saved in the node whose keys end at its position. Inside a page, that is a leaf beside the matching node.
void PrefixCache::find_conv_state(Match& match, CacheKeys keys, int lookback) {
    match.resume_position = std::max(match.length - lookback, 0);
    for (int end = match.length; end > match.resume_position; --end) {
        const int page = (end - 1) / tokens_per_page;
        const auto& siblings = match.nodes[page]->parent->children;
        const auto it = siblings.find(keys.first(end).subspan(size_t{tokens_per_page} * page));
        if (it == siblings.end() || it->second->conv_state.empty()) continue;
        match.resume_position = end;
        match.conv_state = it->second->conv_state;
        match.checkpoint = it->second.get();
    }
}

void PrefixCache::acquire_pages(PageTable& table, const Match& match) {
    assert(table.size() == 0);
    for (Node* node : std::span(match.nodes).first(match.count_full_pages())) {
        table.shared_.push_back(node);
        acquire_node(*node);
        table.pages_.push_back(node->page->data());
    }
    if (match.checkpoint != nullptr) {  // marks it as recently used
        acquire_node(*match.checkpoint);
        release_node(*match.checkpoint);
    }
    if (match.nodes.size() == match.count_full_pages()) return;
    Node& partial = *table.shared_.emplace_back(match.nodes.back());  // referenced so that the copy cannot evict it
    acquire_node(partial);
    append_private_page(table, copy_page(*partial.page));
    table.shared_.pop_back();
    release_node(partial);
}

void PrefixCache::allocate_pages(PageTable& table, int token_count) {
    for (int remaining = ceil_div(token_count, tokens_per_page) - table.size() - 1; remaining >= 0; --remaining) {
        append_private_page(table, allocate_page(remaining));
        get_memory().fill_zero(table.pages_.back(), page_bytes_);
    }
}

void PrefixCache::insert_prefix(PageTable& table, CacheKeys keys) {
    for (size_t page = table.shared_.size(); (page + 1) * tokens_per_page <= keys.size(); ++page) {
        std::unique_ptr<Page> private_page = std::move(table.private_.front());
        table.private_.pop_front();
        --used_pages_;
        // If another sequence has already inserted these keys, its page is identical and private_page is freed.
        Node& node = acquire_child(get_last_shared_node(table), keys.subspan(page * tokens_per_page, tokens_per_page),
                                   std::move(private_page));
        table.shared_.push_back(&node);
        table.pages_[page] = node.page->data();
    }
}

void PrefixCache::insert_with_partial_page(PageTable& table, CacheKeys keys, std::vector<float> conv_state) {
    insert_prefix(table, keys);
    const CacheKeys partial_keys = keys.subspan(table.shared_.size() * tokens_per_page);
    if (partial_keys.empty()) {
        if (!table.shared_.empty() && !conv_state.empty()) table.shared_.back()->conv_state = std::move(conv_state);
        return;
    }
    if (!can_allocate(page_bytes_)) return;
    Node& node = acquire_child(get_last_shared_node(table), partial_keys, copy_page(*table.private_.front()));
    if (!conv_state.empty()) node.conv_state = std::move(conv_state);
    release_node(node);
    evict_to_limits();
}

void PrefixCache::insert_scores(CacheKeys keys, std::span<const ScoredToken> scores, int alternative_count) {
    const Match match = match_prefix(keys.first(std::min(keys.size(), scores.size())));
    size_t first = 0;
    for (Node* const node : match.nodes) {
        if (std::cmp_greater(first + node->keys.size(), match.length)) break;
        if (node->alternative_count < alternative_count || node->scores.size() < node->keys.size()) {
            acquire_node(*node);  // a node's size may change only while it is referenced
            node->scores.assign_range(scores.subspan(first, node->keys.size()));
            node->alternative_count = alternative_count;
            release_node(*node);
        }
        first += tokens_per_page;
    }
}

void PrefixCache::extend_scores(CacheKeys keys, std::vector<ScoredToken>& scores, int alternative_count) {
    const Match match = match_prefix(keys);
    for (size_t position = scores.size(); std::cmp_less(position, match.length); ++position) {
        const Node& node = *match.nodes[position / tokens_per_page];
        if (node.alternative_count < alternative_count || position % tokens_per_page >= node.scores.size()) break;
        std::vector<TokenLogprob>& alternatives =
            scores.emplace_back(node.scores[position % tokens_per_page]).alternatives;
        alternatives.resize(std::min<size_t>(alternatives.size(), alternative_count));
    }
}

void PrefixCache::release_pages(PageTable& table) noexcept {
    max_evictable_pages_ = std::max(max_evictable_pages_, used_pages_);
    used_pages_ -= static_cast<int>(table.private_.size());
    std::for_each(table.shared_.rbegin(), table.shared_.rend(), [this](Node* node) { release_node(*node); });
    table.shared_.clear();
    table.private_.clear();
    table.pages_.clear();
    evict_to_limits();
}

void PrefixCache::erase_prefixes(const CacheKey& first_key) noexcept {
    for (Node* node = &root_;;) {
        const auto child = node->children.lower_bound(node == &root_ ? CacheKeys(&first_key, 1) : CacheKeys());
        if (node == &root_ && (child == root_.children.end() || child->first.front() != first_key)) return;
        if (child != node->children.end()) {
            node = child->second.get();
        } else {
            evict_node(*std::exchange(node, node->parent));
        }
    }
}

bool PrefixCache::can_allocate(int64_t bytes) const {
    const int64_t required = bytes - count_evictable_pages() * page_bytes_;
    return budget_.get_available_bytes(required) >= required;
}

int64_t PrefixCache::evict(int64_t bytes) noexcept {
    int64_t freed = 0;
    for (; freed < bytes && !evictable_.empty(); freed += page_bytes_) evict_node(*evictable_.front());
    return freed;
}

std::unique_ptr<PrefixCache::Page> PrefixCache::allocate_page(int remaining_pages) {
    // The scheduler has checked the budget, so this throws only if another thread has since reserved much of it.
    const int64_t deficit = page_bytes_ - budget_.get_available_bytes(page_bytes_);
    if (deficit > 0 && deficit - evict(deficit + remaining_pages * page_bytes_) > MemoryBudget::headroom_bytes / 2)
        throw std::bad_alloc();
    return std::make_unique<Page>(*this);
}

void PrefixCache::append_private_page(PageTable& table, std::unique_ptr<Page> page) {
    table.private_.push_back(std::move(page));
    ++used_pages_;
    table.pages_.push_back(table.private_.back()->data());
}

std::unique_ptr<PrefixCache::Page> PrefixCache::copy_page(const Page& page) {
    std::unique_ptr<Page> copy = allocate_page();
    get_memory().copy(copy->data(), page.data(), page_bytes_);
    return copy;
}

PrefixCache::Node& PrefixCache::acquire_child(Node& parent, CacheKeys keys, std::unique_ptr<Page> page) {
    const auto it = parent.children.lower_bound(keys);
    if (it != parent.children.end() && !KeysLess()(keys, it->first)) {
        acquire_node(*it->second);
        return *it->second;
    }
    auto node = std::make_unique<Node>(Node{&parent, {keys.begin(), keys.end()}, std::move(page)});
    Node* const previous = it != parent.children.begin() ? std::prev(it)->second.get() : nullptr;
    if (previous != nullptr && count_common_prefix(previous->keys, keys) == std::ssize(previous->keys)) {
        node->scores = previous->scores;  // the new node extends `previous`, and may be matched in its place
        node->alternative_count = previous->alternative_count;
        if (previous->conv_state.empty()) evict_node(*previous);
    }
    Node& added = *node;
    parent.children.emplace(added.keys, std::move(node));
    added.ref_count = 1;
    ++used_pages_;
    return added;
}

void PrefixCache::acquire_node(Node& node) {
    if (node.ref_count++ > 0) return;
    evictable_.erase(node.list_entry);
    evictable_bytes_ -= compute_node_bytes(node);
    ++used_pages_;
}

void PrefixCache::release_node(Node& node) {
    if (--node.ref_count > 0) return;
    node.list_entry = evictable_.insert(evictable_.end(), &node);
    evictable_bytes_ += compute_node_bytes(node);
    --used_pages_;
}

void PrefixCache::evict_node(Node& node) {
    assert(node.ref_count == 0 && node.children.empty());
    evictable_.erase(node.list_entry);
    evictable_bytes_ -= compute_node_bytes(node);
    node.parent->children.erase(node.parent->children.find(node.keys));
}

void PrefixCache::evict_to_limits() {
    while (evictable_bytes_ > max_evictable_bytes_ || count_evictable_pages() > max_evictable_pages_)
        evict_node(*evictable_.front());
}

int64_t PrefixCache::compute_node_bytes(const Node& node) const {
    const size_t score_bytes = sizeof(ScoredToken) + std::max(node.alternative_count, 0) * sizeof(TokenLogprob);
    return page_bytes_ +
           static_cast<int64_t>(sizeof node + node.keys.size() * sizeof(CacheKey) +
                                node.conv_state.size() * sizeof(float) + node.scores.size() * score_bytes);
}

}  // namespace runnel
