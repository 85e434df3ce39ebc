#pragma once

#include <algorithm>
#include <climits>
#include <compare>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/memory_budget.h"
#include "base/token.h"
#include "engine/page_pool.h"
#include "image/image.h"
#include "ops/kv_layout.h"
#include "ops/sampling/sampling_request.h"

namespace runnel {

/// The prefix cache key of one position. Sequences with equal key prefixes have identical KV cache contents there.
struct CacheKey {
    TokenId token = 0;
    /// The digest of this position's image tile, if any. Position 0 also hashes the adapter scales and cache scope.
    Sha256 digest{};

    auto operator<=>(const CacheKey&) const = default;
};

using CacheKeys = std::span<const CacheKey>;

int count_common_prefix(CacheKeys a, CacheKeys b);

/// Owns all KV cache pages, and a radix tree of the finalized pages, indexed by their cache keys.
///
/// A page that no sequence references is evictable: it stays cached until the evictable pages exceed their limit or
/// memory is needed. Eviction is in LRU order, and never removes a page before its descendants.
class PrefixCache {
    struct Page;
    struct Node;

public:
    /// One sequence's pages: the full pages shared through the tree, followed by private pages.
    class PageTable {
    public:
        std::byte* const* data() const { return pages_.data(); }
        int size() const { return static_cast<int>(pages_.size()); }

    private:
        friend PrefixCache;
        std::vector<Node*> shared_;
        std::deque<std::unique_ptr<Page>> private_;
        std::vector<std::byte*> pages_;
    };

    /// The longest cached prefix. Valid until the cache is next modified.
    struct Match {
        int length = 0;
        int referenced_pages = 0;           ///< how many of the full pages another sequence references
        int resume_position = 0;            ///< the convolution state must be recomputed from here to `length`
        std::span<const float> conv_state;  ///< the state at resume_position; if empty, any state will do
        std::vector<Node*> nodes;           ///< the last one may match only in part
        Node* checkpoint = nullptr;         ///< owns conv_state

        size_t count_full_pages() const { return length / tokens_per_page; }
    };

    PrefixCache(PagePool& pool, MemoryBudget& budget, int64_t max_evictable_bytes);
    ~PrefixCache();
    PrefixCache(const PrefixCache&) = delete;
    PrefixCache& operator=(const PrefixCache&) = delete;

    /// Limits the evictable pages to max(256, peak used pages), which is enough for the prefixes that consecutive
    /// requests share. Suits workloads that never continue a finished sequence.
    void limit_evictable_pages() { max_evictable_pages_ = 256; }

    /// Uses the latest saved convolution state within `lookback` positions of the match's end.
    Match match_prefix(CacheKeys keys, int lookback = 0);
    /// Fills the empty `table` with the full pages of `match` and a copy of its partial page.
    void acquire_pages(PageTable& table, const Match& match);
    /// Appends zeroed pages until `table` covers `token_count` positions.
    void allocate_pages(PageTable& table, int token_count);
    /// Inserts the full pages that `keys` covers into the tree. The KV cache must be final at those positions.
    void insert_prefix(PageTable& table, CacheKeys keys);
    /// Calls insert_prefix, then inserts a copy of the last, partial page, and `conv_state` unless it is empty.
    void insert_with_partial_page(PageTable& table, CacheKeys keys, std::vector<float> conv_state = {});
    /// Stores the scores of the leading tokens in the cached pages of `keys`, whose full pages must be referenced.
    void insert_scores(CacheKeys keys, std::span<const ScoredToken> scores, int alternative_count);
    /// Appends the cached scores that follow `scores`, if they have at least `alternative_count` alternatives.
    void extend_scores(CacheKeys keys, std::vector<ScoredToken>& scores, int alternative_count);
    void release_pages(PageTable& table) noexcept;
    /// Evicts every page of the prefixes that start with `first_key`. No table may reference these pages.
    void erase_prefixes(const CacheKey& first_key) noexcept;

    /// Returns true if the budget has `bytes` available, counting evictable pages as free.
    bool can_allocate(int64_t bytes) const;
    /// Evicts pages until `bytes` are freed or no evictable page remains. Returns the bytes freed.
    int64_t evict(int64_t bytes) noexcept;

    Memory& get_memory() const { return pool_.get_memory(); }
    MemoryBudget& get_budget() const { return budget_; }
    int64_t get_page_bytes() const { return page_bytes_; }
    int count_used_pages() const { return used_pages_; }
    int count_evictable_pages() const { return static_cast<int>(evictable_.size()); }
    int count_allocated_pages() const { return pool_.count_pages(); }

private:
    struct KeysLess {
        bool operator()(CacheKeys a, CacheKeys b) const { return std::ranges::lexicographical_compare(a, b); }
    };

    struct Page {
        explicit Page(PrefixCache& cache)
            : pool(cache.pool_), reservation(cache.budget_, pool.get_page_bytes()), index(pool.allocate_page()) {}
        Page(const Page&) = delete;
        Page& operator=(const Page&) = delete;
        ~Page() { pool.release_page(index); }

        std::byte* data() const { return pool.get_address(index); }

        PagePool& pool;
        MemoryReservation reservation;
        PagePool::PageIndex index;
    };

    struct Node {
        Node* parent = nullptr;
        std::vector<CacheKey> keys;  ///< one full page of keys; a leaf may have fewer
        std::unique_ptr<Page> page;
        std::vector<float> conv_state;                                  ///< optional: the state after `keys`
        std::vector<ScoredToken> scores;                                ///< optional: of the leading keys
        int alternative_count = -1;                                     ///< of `scores`
        std::map<CacheKeys, std::unique_ptr<Node>, KeysLess> children;  ///< indexed by each child's `keys`
        int ref_count = 0;
        std::list<Node*>::iterator list_entry;  ///< in evictable_, if ref_count is 0
    };

    void find_conv_state(Match& match, CacheKeys keys, int lookback);
    Node& get_last_shared_node(const PageTable& table) { return table.shared_.empty() ? root_ : *table.shared_.back(); }
    /// `remaining_pages` more allocations follow immediately; any eviction frees memory for them too.
    std::unique_ptr<Page> allocate_page(int remaining_pages = 0);
    void append_private_page(PageTable& table, std::unique_ptr<Page> page);
    std::unique_ptr<Page> copy_page(const Page& page);
    /// Adds a reference to the child of `parent` with `keys`, creating the child from `page` if it does not exist.
    Node& acquire_child(Node& parent, CacheKeys keys, std::unique_ptr<Page> page);
    void acquire_node(Node& node);
    void release_node(Node& node);
    void evict_node(Node& node);
    void evict_to_limits();
    int64_t compute_node_bytes(const Node& node) const;

    PagePool& pool_;
    MemoryBudget& budget_;
    int64_t page_bytes_;
    int64_t max_evictable_bytes_;
    int64_t evictable_bytes_ = 0;
    int max_evictable_pages_ = INT_MAX;
    int used_pages_ = 0;
    Node root_;
    std::list<Node*> evictable_;  ///< least recently used first
};

}  // namespace runnel
