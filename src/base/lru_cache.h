#pragma once

#include <list>
#include <map>
#include <mutex>
#include <optional>

#include "base/memory_budget.h"

namespace runnel {

/// Thread-safe LRU cache of at most `max_bytes`. Also evicts entries when the memory budget is exhausted.
template <typename Key, typename Value>
class LruCache {
public:
    /// If `is_reclaimable`, the budget evicts entries from any thread. Otherwise the owner must call evict().
    explicit LruCache(size_t max_bytes, MemoryBudget& budget = MemoryBudget::get_global(), bool is_reclaimable = true)
        : budget_(budget), max_bytes_(static_cast<int64_t>(max_bytes)) {
        if (is_reclaimable) reclaimer_.emplace(budget, [this](int64_t deficit) { evict(deficit); });
    }

    void evict(int64_t bytes) {
        const std::lock_guard lock(mutex_);
        evict_to(total_bytes_ - bytes);
    }

    std::optional<Value> find(const Key& key) {
        const std::lock_guard lock(mutex_);
        const auto found = entries_.find(key);
        if (found == entries_.end()) return std::nullopt;
        lru_order_.splice(lru_order_.end(), lru_order_, found->second.lru_node);
        return found->second.value;
    }

    /// Does nothing if `key` is already present.
    void insert(Key key, Value value, size_t bytes) {
        std::list<const Key*> lru_node(1);  // allocated first, so that bad_alloc leaves the cache unchanged
        Entry new_entry{std::move(value), MemoryReservation(budget_, static_cast<int64_t>(bytes)), lru_node.begin()};
        const std::lock_guard lock(mutex_);
        const auto [entry, is_new] = entries_.try_emplace(std::move(key), std::move(new_entry));
        if (!is_new) return;
        lru_node.front() = &entry->first;
        lru_order_.splice(lru_order_.end(), lru_node);
        total_bytes_ += entry->second.reservation.size_bytes();
        evict_to(max_bytes_);
    }

private:
    struct Entry {
        Value value;
        MemoryReservation reservation;
        typename std::list<const Key*>::iterator lru_node;
    };

    void evict_to(int64_t target_bytes) {
        for (; total_bytes_ > target_bytes && !lru_order_.empty(); lru_order_.pop_front())
            total_bytes_ -= entries_.extract(*lru_order_.front()).mapped().reservation.size_bytes();
    }

    MemoryBudget& budget_;
    std::mutex mutex_;
    int64_t max_bytes_;
    int64_t total_bytes_ = 0;
    std::map<Key, Entry> entries_;
    std::list<const Key*> lru_order_;  ///< least recently used first
    std::optional<Reclaimer> reclaimer_;
};

}  // namespace runnel
