#include <atomic>
#include <future>

#include <gmock/gmock.h>

#include "base/lru_cache.h"
#include "base/request_memory.h"

namespace runnel {
namespace {

constexpr int64_t mib = 1 << 20;

/// A budget whose system query reports `free_bytes` in addition to the headroom.
struct FakeSystem {
    std::atomic<int64_t> free_bytes = 100 * mib;
    MemoryBudget budget{[this] { return free_bytes + MemoryBudget::headroom_bytes; }};
};

/// Runs `reserve` and returns "reserved", "retryable" or "permanent".
std::string try_reserve(const std::function<void()>& reserve) try {
    reserve();
    return "reserved";
} catch (const MemoryBudgetExceeded& error) {
    return error.is_retryable ? "retryable" : "permanent";
}

std::stop_token make_stopped_token() {
    const std::stop_source source;
    source.request_stop();
    return source.get_token();
}

TEST(MemoryBudget, CountsReservationOnceBeforeAndAfterAllocation) {
    FakeSystem system;
    MemoryReservation first(system.budget, 0);
    first.grow_to(60 * mib, {});
    EXPECT_EQ(system.budget.get_available_bytes(50 * mib), 40 * mib);
    system.free_bytes -= 60 * mib;
    first.shrink_to(60 * mib);
    EXPECT_EQ(system.budget.get_available_bytes(50 * mib), 40 * mib);
    EXPECT_EQ(system.budget.get_capacity(), 100 * mib);
}

TEST(MemoryBudget, LargeReservationQueriesSystemAgain) {
    FakeSystem system;
    MemoryReservation reservation(system.budget, 0);
    reservation.grow_to(mib, {});
    system.free_bytes = 10 * mib;
    EXPECT_THAT(
        [&] { reservation.grow_to(50 * mib, {}); },
        testing::ThrowsMessage<MemoryBudgetExceeded>(testing::HasSubstr("needs 50.0 MiB, and at most 11.0 MiB")));
}

TEST(MemoryBudget, SmallReservationUsesCachedQueryUntilRefreshInterval) {
    using Duration = MemoryBudget::Clock::duration;
    const auto measure_available = [](Duration refresh_interval, int64_t requested_bytes) {
        int64_t free_bytes = 100 * mib;
        MemoryBudget budget([&free_bytes] { return free_bytes + MemoryBudget::headroom_bytes; }, refresh_interval);
        budget.get_available_bytes(mib);
        const MemoryReservation page(budget, mib);
        free_bytes = 50 * mib;
        return budget.get_available_bytes(requested_bytes);
    };
    EXPECT_EQ(measure_available(Duration::zero(), mib), 50 * mib);
    EXPECT_EQ(measure_available(Duration::max(), mib), 99 * mib);
    EXPECT_EQ(measure_available(Duration::max(), 10 * mib), 50 * mib);
}

TEST(MemoryBudget, ErrorReportsWhetherRetryable) {
    FakeSystem system;
    system.budget.set_limit(80 * mib);
    const MemoryReservation other(system.budget, 80 * mib);
    MemoryReservation reservation(system.budget, 0);
    EXPECT_EQ(try_reserve([&] { reservation.grow_to(81 * mib, {}); }), "permanent");
    EXPECT_EQ(try_reserve([&] { reservation.grow_to(30 * mib, make_stopped_token()); }), "retryable");
    EXPECT_EQ(try_reserve([&] { reservation.grow_to(100'000, make_stopped_token()); }), "reserved");
    EXPECT_EQ(try_reserve([&] { reservation.grow_nonblocking(10 * mib); }), "reserved");
    EXPECT_EQ(try_reserve([&] { reservation.grow_nonblocking(30 * mib); }), "retryable");
}

TEST(MemoryBudget, BlockedReservationSucceedsWhenMemoryIsReleased) {
    FakeSystem system;
    system.budget.set_limit(80 * mib);
    MemoryReservation other(system.budget, 70 * mib);
    std::atomic<int64_t> deficit_bytes = 0;
    const Reclaimer reclaimer(system.budget, [&deficit_bytes](int64_t bytes) { deficit_bytes = bytes; });
    auto waiter =
        std::async([&] { return try_reserve([&] { MemoryReservation(system.budget, 0).grow_to(30 * mib, {}); }); });
    while (deficit_bytes == 0) std::this_thread::yield();
    EXPECT_EQ(deficit_bytes, 20 * mib);
    other.shrink_to(50 * mib);
    EXPECT_EQ(waiter.get(), "reserved");
}

TEST(MemoryBudget, FailsOneReservationToResolveDeadlock) {
    FakeSystem system;
    system.budget.set_limit(80 * mib);
    const auto grow_reservation = [](MemoryReservation reservation) {
        return try_reserve([&reservation] { MemoryReservation(std::move(reservation)).grow_to(60 * mib, {}); });
    };
    MemoryReservation first(system.budget, 30 * mib);
    auto second = std::async(grow_reservation, MemoryReservation(system.budget, 30 * mib));
    EXPECT_THAT((std::vector{grow_reservation(std::move(first)), second.get()}),
                testing::UnorderedElementsAre("reserved", "retryable"));
}

TEST(MemoryBudget, EvictsLruCacheEntriesUnderMemoryPressure) {
    FakeSystem system;
    system.budget.set_limit(80 * mib);
    LruCache<int, int> cache(100 * mib, system.budget);
    for (int key = 0; key < 4; ++key) cache.insert(key, key, 20 * mib);
    MemoryReservation(system.budget, 0).grow_to(30 * mib, {});
    EXPECT_FALSE(cache.find(1));
    EXPECT_TRUE(cache.find(2));
}

TEST(RequestMemory, RefundsChargesWhenScopeOrRequestEnds) {
    FakeSystem system;
    charge_memory(1000 * mib);  // ignored outside a request
    {
        const RequestMemory request({}, system.budget);
        charge_memory(10 * mib);
        {
            const MemoryScope scope;
            charge_memory(20 * mib);
            const RequestMemory nested({}, system.budget);
            charge_memory(5 * mib);
            EXPECT_EQ(system.budget.get_reserved_bytes(), 35 * mib);
        }
        EXPECT_EQ(RequestMemory::commit_charges(), 10 * mib);
        EXPECT_EQ(system.budget.get_reserved_bytes(), 10 * mib);
    }
    EXPECT_EQ(system.budget.get_reserved_bytes(), 0);
}

}  // namespace
}  // namespace runnel
