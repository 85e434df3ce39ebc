#include "base/thread_pool.h"

#include <map>
#include <mutex>
#include <system_error>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/process_singleton.h"

namespace runnel {
namespace {

/// Spin time before a worker sleeps: longer than the gap between decode steps, but negligible as idle CPU usage.
constexpr std::chrono::milliseconds max_spin_time{2};

/// Yields every 64th iteration, so that a waiting thread frees its core when there are more threads than cores.
void spin_once(unsigned spin_count) {
    if (spin_count % 64 == 63) {
        std::this_thread::yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

bool ThreadPool::WorkRange::is_empty() const {
    const Bounds current = bounds;
    return current.begin == current.end;
}

std::optional<int> ThreadPool::WorkRange::pop_index(bool from_front) {
    for (Bounds old = bounds.load(std::memory_order_relaxed); old.begin < old.end;) {
        const Bounds remaining = from_front ? Bounds{old.begin + 1, old.end} : Bounds{old.begin, old.end - 1};
        if (bounds.compare_exchange_weak(old, remaining, std::memory_order_acquire))
            return from_front ? old.begin : remaining.end;
    }
    return std::nullopt;
}

ThreadPool::ThreadPool(int thread_count) : ranges_(thread_count > 0 ? thread_count : get_default_thread_count()) {
    try {
        for (int thread = 1; thread < size(); ++thread) {
            workers_.emplace_back([this, thread] {
                for (; !is_stopping_; wait_for_work(thread)) process_indices(thread);
            });
        }
    } catch (const std::system_error& error) {
        stop_workers();
        throw_error("cannot start {} threads: {}", size(), error.what());
    }
}

ThreadPool::~ThreadPool() {
    stop_workers();
}

std::shared_ptr<ThreadPool> ThreadPool::get_shared(int thread_count) {
    struct Pools {
        std::mutex mutex;
        std::map<int, std::weak_ptr<ThreadPool>> by_size;
    };
    auto& [mutex, pools] = get_process_singleton<Pools>();
    if (thread_count <= 0) thread_count = get_default_thread_count();
    const std::lock_guard guard(mutex);
    std::shared_ptr<ThreadPool> pool = pools[thread_count].lock();
    if (!pool) pools[thread_count] = pool = std::make_shared<ThreadPool>(thread_count);
    return pool;
}

/// Uses a ticket lock, because a mutex lets a caller that relocks immediately starve the others.
void ThreadPool::lock() {
    if (lock_owner_ != std::this_thread::get_id()) {
        const uint32_t ticket = next_ticket_++;
        for (uint32_t seen = current_ticket_; seen != ticket; seen = current_ticket_) current_ticket_.wait(seen);
        lock_owner_ = std::this_thread::get_id();
    }
    ++lock_depth_;
}

void ThreadPool::unlock() {
    if (--lock_depth_ > 0) return;
    lock_owner_ = std::thread::id();
    ++current_ticket_;
    current_ticket_.notify_all();
}

void ThreadPool::stop_workers() {
    is_stopping_ = true;
    ++wakeup_count_;
    wakeup_count_.notify_all();
    for (os::Thread& worker : workers_) worker.join();
}

void ThreadPool::run_loop(int count, const void* body, BodyInvoker invoker) {
    if (count <= 1 || workers_.empty()) {
        for (int index = 0; index < count; ++index) invoker(body, index, 0);
        return;
    }
    const std::lock_guard guard(*this);
    const auto start_time = Clock::now();
    body_ = body;
    invoker_ = invoker;
    unfinished_count_.store(count, std::memory_order_relaxed);
    const auto get_begin = [&](int thread) {
        return static_cast<int>(ceil_div<int64_t>(int64_t{count} * thread, size()));
    };
    for (int thread = 0; thread < size(); ++thread)
        ranges_[thread].bounds.store({get_begin(thread), get_begin(thread + 1)}, std::memory_order_release);
    if (sleeper_count_.fetch_add(0) > 0) {  // read-modify-write: a worker about to sleep is counted or sees its range
        ++wakeup_count_;
        wakeup_count_.notify_all();
    }
    process_indices(0);
    for (unsigned i = 0; unfinished_count_.load(std::memory_order_acquire) != 0; ++i) spin_once(i);
    stats_ = {stats_.loop_count + 1, stats_.elapsed + (Clock::now() - start_time)};
    if (has_failed_.load(std::memory_order_relaxed)) {
        has_failed_ = false;
        std::rethrow_exception(std::exchange(first_exception_, nullptr));
    }
}

void ThreadPool::process_indices(int thread) {
    int finished_count = 0;
    for (int i = 0; i < size(); ++i) {
        while (const std::optional<int> index = ranges_[(thread + i) % size()].pop_index(/*from_front=*/i == 0)) {
            try {
                if (!has_failed_.load(std::memory_order_relaxed)) invoker_(body_, *index, thread);
            } catch (...) {
                if (!has_failed_.exchange(true)) first_exception_ = std::current_exception();
            }
            ++finished_count;
        }
    }
    if (finished_count > 0) unfinished_count_.fetch_sub(finished_count, std::memory_order_release);
}

/// Spins and then sleeps until the range of `thread` has indices or the pool stops. May return spuriously.
void ThreadPool::wait_for_work(int thread) {
    const auto is_idle = [&] { return ranges_[thread].is_empty() && !is_stopping_; };
    const auto deadline = Clock::now() + max_spin_time;
    for (unsigned spin_count = 0; is_idle(); ++spin_count) {
        spin_once(spin_count);
        if (spin_count % 64 != 63 || Clock::now() < deadline) continue;
        const uint32_t wakeup_count = wakeup_count_;
        ++sleeper_count_;
        if (is_idle()) wakeup_count_.wait(wakeup_count);
        --sleeper_count_;
        return;
    }
}

}  // namespace runnel
