#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/os/thread.h"
#include "engine/clock.h"
#include "engine/disk/disk_page_store.h"
#include "engine/disk/host_page.h"

namespace runnel {

/// A thread that reads pages round-robin, one per lookup. Only wait_for_results and the destructor block on it.
class PageReader {
public:
    static constexpr std::chrono::seconds read_timeout{2};

    /// The results of a lookup since the last call to take_results.
    struct ReadResults {
        std::list<HostPage> pages;         ///< the next consecutive pages
        std::optional<int> first_missing;  ///< the index of the first resident page that is not on disk
        bool is_done = false;              ///< no more results will follow
    };

    class Lookup {
        friend PageReader;
        std::vector<PageId> page_ids_;
        int resident_count_ = 0;
        int next_index_ = 0;
        bool is_cancelled_ = false;
        ReadResults results_;
    };

    PageReader(const DiskPageStore& store, MemoryBudget& budget, int64_t page_bytes);
    ~PageReader();

    /// Touches the first `resident_count` pages, which are already in memory, and reads the rest up to the first miss.
    /// Returns null if `page_ids` is empty, the queue is full, or the current read has exceeded read_timeout.
    std::shared_ptr<Lookup> start_lookup(std::vector<PageId> page_ids, int resident_count);
    ReadResults take_results(Lookup& lookup);
    void cancel_lookup(Lookup& lookup) noexcept;
    /// Blocks for at most 5 ms. Returns immediately if results have arrived since the last call.
    void wait_for_results();

private:
    void run_loop();
    // can_read_ahead and process_next_page require mutex_.
    bool can_read_ahead(const Lookup& lookup) const;
    void process_next_page(Lookup& lookup, std::unique_lock<std::mutex>& lock);

    const DiskPageStore& store_;
    MemoryBudget& budget_;
    int64_t page_bytes_;
    std::mutex mutex_;
    std::condition_variable wakeup_;
    std::condition_variable results_ready_;
    std::list<std::shared_ptr<Lookup>> lookups_;
    std::optional<Clock::time_point> read_start_time_;  ///< set while a page is being read
    bool has_results_ = false;
    bool is_stopping_ = false;
    os::Thread thread_;  ///< last, so that it is joined before the other members are destroyed
};

}  // namespace runnel
