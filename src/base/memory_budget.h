#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <stdexcept>
#include <stop_token>
#include <string_view>

#include "base/machine.h"

namespace runnel {

/// Thrown when a reservation fails. Not derived from Error, because the field being parsed is not invalid.
class MemoryBudgetExceeded : public std::runtime_error {
public:
    /// `capacity_bytes` is what the request could reserve alone; `available_bytes` is what other requests leave for it.
    MemoryBudgetExceeded(std::string_view subject, int64_t required_bytes, int64_t capacity_bytes,
                         int64_t available_bytes);

    bool is_retryable;
};

/// Tracks the memory that requests may reserve, based on the available memory that the system reports. Thread-safe.
class MemoryBudget {
public:
    using Clock = std::chrono::steady_clock;

    /// Headroom that is never reserved, for allocations that are too small or short-lived to track.
    static constexpr int64_t headroom_bytes = int64_t{32} << 20;

    /// `query_available_bytes` returns the allocatable memory. Its result is cached for at most `refresh_interval`.
    explicit MemoryBudget(
        std::function<int64_t()> query_available_bytes = [] { return query_available_memory(); },
        Clock::duration refresh_interval = std::chrono::milliseconds(100))
        : query_available_bytes_(std::move(query_available_bytes)), refresh_interval_(refresh_interval) {}

    /// Returns the host memory budget, which all models of the process share.
    static MemoryBudget& get_global();

    /// Caps the sum of all reservations at `bytes`, regardless of the available memory.
    void set_limit(int64_t bytes);

    /// Reports unreserved bytes that a Reclaimer can free: `idle_bytes` now, and `busy_bytes` after other requests end.
    void set_evictable(int64_t idle_bytes, int64_t busy_bytes);
    /// Returns true if the system's free memory, rather than set_limit, bounds the next reservation.
    bool is_bound_by_system();

    /// Returns the bytes that can be reserved; negative if the budget is overcommitted. Queries the system again if
    /// `requested_bytes` is large or exceeds the cached value.
    int64_t get_available_bytes(int64_t requested_bytes);
    /// Returns the bytes that could be reserved if all reservations were released and all evictable memory freed.
    int64_t get_capacity();
    int64_t get_reserved_bytes();

    /// Asks each Reclaimer to free `bytes`. A cache may evict asynchronously.
    void request_eviction(int64_t bytes);
    /// Returns the allocator's free memory to the system if at least 16 MiB were released since the last trim.
    void trim_heap();

private:
    friend class MemoryReservation;
    friend class Reclaimer;

    // These functions require mutex_ to be held.
    void refresh_free_bytes();
    int64_t update_available_bytes(int64_t requested_bytes);
    int64_t get_cached_available() const {
        return std::min(free_bytes_ - pending_bytes_, limit_bytes_ - reserved_bytes_);
    }
    int64_t get_cached_capacity() const { return get_capacity_after(evictable_idle_bytes_ + evictable_busy_bytes_); }
    int64_t get_capacity_after(int64_t evicted_bytes) const {
        return std::min(free_bytes_ + reserved_bytes_ + evicted_bytes, limit_bytes_);
    }

    std::function<int64_t()> query_available_bytes_;
    Clock::duration refresh_interval_;
    std::mutex mutex_;
    int64_t limit_bytes_ = INT64_MAX;
    int64_t free_bytes_ = 0;  ///< last query result, minus headroom_bytes and allocations since
    int64_t reserved_bytes_ = 0;
    int64_t pending_bytes_ = 0;  ///< reserved but possibly not yet allocated, so invisible to a query
    int64_t waiter_bytes_ = 0;   ///< reserved by threads that are blocked in grow_to
    int64_t evictable_idle_bytes_ = 0;
    int64_t evictable_busy_bytes_ = 0;
    int64_t allocated_since_query_ = 0;
    int64_t freed_since_query_ = 0;
    int64_t freed_since_trim_ = 0;
    Clock::time_point query_time_;

    std::mutex reclaimers_mutex_;
    std::list<std::function<void(int64_t)>> reclaimers_;
};

/// RAII reservation of bytes from a MemoryBudget. Not thread-safe.
class MemoryReservation {
public:
    MemoryReservation() = default;
    /// Reserves `bytes` unconditionally. The caller must have checked availability and must allocate immediately.
    MemoryReservation(MemoryBudget& budget, int64_t bytes);
    MemoryReservation(MemoryReservation&& other) noexcept { *this = std::move(other); }
    MemoryReservation& operator=(MemoryReservation&& other) noexcept;
    ~MemoryReservation() { shrink_to(0); }

    int64_t size_bytes() const { return bytes_; }

    // The grow functions raise the reservation to at least `bytes` or throw MemoryBudgetExceeded. Previously reserved
    // bytes must already be allocated. A reservation of up to 256 KiB always succeeds.

    /// Blocks while other reservations hold the memory. Throws if `stop` is requested or waiting would deadlock.
    void grow_to(int64_t bytes, const std::stop_token& stop);
    /// Never blocks, and may use up to half of MemoryBudget::headroom_bytes instead.
    void grow_nonblocking(int64_t bytes);

    /// Lowers the reservation to at most `bytes` and marks the remainder as allocated.
    void shrink_to(int64_t bytes) noexcept;

private:
    /// Requires the budget's mutex to be held.
    void resize(int64_t bytes, int64_t pending_bytes);
    MemoryBudgetExceeded make_budget_error(int64_t bytes) const;

    MemoryBudget* budget_ = nullptr;
    int64_t bytes_ = 0;
    int64_t pending_bytes_ = 0;
};

/// RAII registration of `evict`, which is called with the deficit in bytes, from any thread, when memory runs out.
class Reclaimer {
public:
    Reclaimer(MemoryBudget& budget, std::function<void(int64_t)> evict);
    ~Reclaimer();
    Reclaimer(const Reclaimer&) = delete;
    Reclaimer& operator=(const Reclaimer&) = delete;

private:
    MemoryBudget& budget_;
    std::list<std::function<void(int64_t)>>::iterator registration_;
};

}  // namespace runnel
