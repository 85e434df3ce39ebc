#include "engine/page_pool.h"

#include <gtest/gtest.h>

#include "engine/simulation.h"

namespace runnel {
namespace {

TEST(PagePool, AllocatesOncePerSlabAndFreesEmptySlabs) {
    FailingMemory memory;
    int allocation_count = 0;
    memory.should_fail = [&] { return ++allocation_count == 3; };
    PagePool pool(memory, 64, 4);
    for (int i = 0; i < 8; ++i) EXPECT_EQ(pool.allocate_page(), i);
    EXPECT_EQ(allocation_count, 2);
    EXPECT_EQ(pool.get_address(7) - pool.get_address(4), 3 * 64);
    EXPECT_THROW(pool.allocate_page(), std::bad_alloc);
    EXPECT_EQ(pool.allocate_page(), 8);

    for (const int index : {5, 8, 2}) pool.release_page(index);
    EXPECT_EQ(pool.count_pages(), 6);
    EXPECT_EQ(pool.count_free_bytes(), 2 * 64);
    EXPECT_EQ(pool.allocate_page(), 2);
    EXPECT_EQ(pool.allocate_page(), 5);
    EXPECT_EQ(allocation_count, 4);
}

}  // namespace
}  // namespace runnel
