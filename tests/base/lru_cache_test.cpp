#include "base/lru_cache.h"

#include <gtest/gtest.h>

namespace runnel {
namespace {

TEST(LruCache, EvictsLeastRecentlyUsedEntries) {
    LruCache<char, int> cache(10);
    cache.insert('a', 1, 4);
    cache.insert('b', 2, 3);
    cache.insert('c', 3, 3);
    EXPECT_EQ(cache.find('a'), 1);
    cache.insert('d', 4, 5);
    EXPECT_EQ(cache.find('a'), 1);
    EXPECT_EQ(cache.find('d'), 4);
    EXPECT_FALSE(cache.find('b') || cache.find('c'));
}

TEST(LruCache, IgnoresDuplicateKeyAndEvictsOversizedEntry) {
    LruCache<char, int> cache(10);
    cache.insert('a', 1, 6);
    cache.insert('a', 2, 6);
    EXPECT_EQ(cache.find('a'), 1);
    cache.insert('b', 3, 11);
    EXPECT_FALSE(cache.find('b'));
}

TEST(LruCache, BudgetEvictsOnlyFromReclaimableCache) {
    MemoryBudget budget;
    LruCache<char, int> reclaimable_cache(10, budget);
    LruCache<char, int> manual_cache(10, budget, /*is_reclaimable=*/false);
    reclaimable_cache.insert('a', 1, 4);
    manual_cache.insert('a', 1, 3);
    manual_cache.insert('b', 2, 2);
    budget.request_eviction(1);
    EXPECT_FALSE(reclaimable_cache.find('a'));
    EXPECT_EQ(budget.get_reserved_bytes(), 5);
    manual_cache.evict(1);
    EXPECT_FALSE(manual_cache.find('a'));
    EXPECT_EQ(budget.get_reserved_bytes(), 2);
}

}  // namespace
}  // namespace runnel
