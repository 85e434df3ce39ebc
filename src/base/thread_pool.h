#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/os/thread.h"

namespace runnel {

/// Work-stealing pool that runs parallel loops on a fixed set of threads, including the caller's. Each thread pops
/// indices from the front of its own equal, contiguous range, then steals from the back of the others. Contention is
/// rare, and a descheduled thread delays only its current index. Idle workers spin briefly and then sleep.
class ThreadPool {
public:
    /// A `thread_count` <= 0 selects get_default_thread_count().
    explicit ThreadPool(int thread_count);
    ~ThreadPool();
    ThreadPool(const ThreadPool&) = delete;
    ThreadPool& operator=(const ThreadPool&) = delete;

    /// Returns the process-wide pool with `thread_count` threads, which exit when the last owner releases the pool.
    static std::shared_ptr<ThreadPool> get_shared(int thread_count);

    int size() const { return static_cast<int>(ranges_.size()); }

    /// Recursive FIFO lock. parallel_for holds it for one loop; a caller can hold it across several loops.
    void lock();
    void unlock();
    /// Returns true if another caller is waiting for the lock. Requires the lock to be held.
    bool has_waiters() const { return next_ticket_ - current_ticket_ > 1; }

    /// Calls body(index, thread) for each index in [0, count), with thread in [0, size()). After an exception, skips
    /// the remaining indices and rethrows the first exception.
    template <typename Body>
    void parallel_for(int count, const Body& body) {
        run_loop(count, &body,
                 [](const void* erased, int index, int thread) { (*static_cast<const Body*>(erased))(index, thread); });
    }

    /// Totals for the multithreaded loops, each of which ends in a barrier. Must not be read while a loop runs.
    struct LoopStats {
        int64_t loop_count = 0;
        std::chrono::duration<double> elapsed{};
    };
    LoopStats get_stats() const { return stats_; }

private:
    using Clock = std::chrono::steady_clock;
    using BodyInvoker = void (*)(const void* body, int index, int thread);

    /// A thread's unclaimed indices.
    struct alignas(128) WorkRange {  // two cache lines, which some processors prefetch together
        struct alignas(8) Bounds {
            int begin = 0;
            int end = 0;
        };

        bool is_empty() const;
        std::optional<int> pop_index(bool from_front);

        std::atomic<Bounds> bounds = Bounds{};  // Clang deletes the default constructor while ThreadPool is incomplete
    };

    void run_loop(int count, const void* body, BodyInvoker invoker);
    void process_indices(int thread);
    void wait_for_work(int thread);
    void stop_workers();

    std::atomic<uint32_t> next_ticket_ = 0;
    std::atomic<uint32_t> current_ticket_ = 0;
    std::atomic<std::thread::id> lock_owner_;
    int lock_depth_ = 0;
    LoopStats stats_;

    // State of the current loop. Written only while no index is outstanding.
    const void* body_ = nullptr;
    BodyInvoker invoker_ = nullptr;
    std::vector<WorkRange> ranges_;  ///< one per thread

    alignas(64) std::atomic<int> unfinished_count_ = 0;
    alignas(64) std::atomic<int> sleeper_count_ = 0;
    std::atomic<uint32_t> wakeup_count_ = 0;
    std::atomic<bool> is_stopping_ = false;
    std::atomic<bool> has_failed_ = false;
    std::exception_ptr first_exception_;
    std::vector<os::Thread> workers_;
};

}  // namespace runnel
