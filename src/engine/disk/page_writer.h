#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <set>

#include "base/os/thread.h"
#include "engine/clock.h"
#include "engine/disk/disk_page_store.h"
#include "engine/disk/host_page.h"
#include "ops/memory.h"

namespace runnel {

/// A queue of pages and the thread that writes them. Only the destructor waits for the disk.
class PageWriter {
public:
    static constexpr int64_t max_queued_bytes = int64_t{256} << 20;

    PageWriter(DiskPageStore& store, MemoryBudget& budget, int64_t page_bytes);
    /// Writes the queued pages, for about 5 seconds at most.
    ~PageWriter();

    /// Queues a copy of `page` from `memory`. Returns false if the queue or the budget is full. Single caller only.
    bool try_enqueue(const PageId& id, Memory& memory, const std::byte* page);

private:
    struct QueuedPage {
        PageId id;
        HostPage page;
        Clock::time_point enqueue_time = Clock::now();
    };

    void run_loop();
    void save_page(const QueuedPage& queued) noexcept;
    void drop_queue_if_stalled();

    DiskPageStore& store_;
    MemoryBudget& budget_;
    int64_t page_bytes_;
    std::mutex mutex_;
    std::condition_variable wakeup_;
    std::list<QueuedPage> queue_;
    std::set<Sha256> queued_hashes_;
    std::optional<Clock::time_point> shutdown_deadline_;  ///< set by the destructor
    Reclaimer reclaimer_;
    os::Thread thread_;  ///< last, so that it is joined before the other members are destroyed
};

}  // namespace runnel
