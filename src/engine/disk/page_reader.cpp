#include "engine/disk/page_reader.h"

#include <algorithm>
#include <utility>

namespace runnel {

PageReader::PageReader(const DiskPageStore& store, MemoryBudget& budget, int64_t page_bytes)
    : store_(store), budget_(budget), page_bytes_(page_bytes), thread_([this] { run_loop(); }) {}

PageReader::~PageReader() {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
    wakeup_.notify_one();
}

std::shared_ptr<PageReader::Lookup> PageReader::start_lookup(std::vector<PageId> page_ids, int resident_count) {
    constexpr size_t max_lookups = 1024;
    auto lookup = std::make_shared<Lookup>();
    lookup->page_ids_ = std::move(page_ids);
    lookup->resident_count_ = resident_count;
    const std::lock_guard lock(mutex_);
    const bool is_stalled = read_start_time_ && Clock::now() - *read_start_time_ > read_timeout;
    if (lookup->page_ids_.empty() || is_stalled || lookups_.size() >= max_lookups) return nullptr;
    lookups_.push_back(lookup);
    wakeup_.notify_one();
    return lookup;
}

PageReader::ReadResults PageReader::take_results(Lookup& lookup) {
    const std::lock_guard lock(mutex_);
    ReadResults results = std::exchange(lookup.results_, {.is_done = lookup.results_.is_done});
    if (!results.pages.empty()) wakeup_.notify_one();
    return results;
}

void PageReader::cancel_lookup(Lookup& lookup) noexcept {
    const std::lock_guard lock(mutex_);
    lookup.is_cancelled_ = true;
    lookup.results_.pages.clear();
    wakeup_.notify_one();
}

void PageReader::wait_for_results() {
    std::unique_lock lock(mutex_);
    results_ready_.wait_for(lock, std::chrono::milliseconds(5), [this] { return has_results_; });
    has_results_ = false;
}

void PageReader::run_loop() {
    std::unique_lock lock(mutex_);
    while (!is_stopping_) {
        const auto it = std::ranges::find_if(lookups_, [this](const auto& lookup) { return can_read_ahead(*lookup); });
        if (it == lookups_.end()) {
            wakeup_.wait(lock);
            continue;
        }
        Lookup& lookup = **it;
        process_next_page(lookup, lock);
        const int end = lookup.is_cancelled_ ? lookup.resident_count_ : static_cast<int>(lookup.page_ids_.size());
        lookup.results_.is_done = lookup.next_index_ >= end;
        has_results_ |= lookup.results_.is_done || !lookup.results_.pages.empty();
        if (has_results_) results_ready_.notify_one();
        lookups_.splice(lookups_.end(), lookups_, it);
        if (lookup.results_.is_done) lookups_.pop_back();
    }
}

bool PageReader::can_read_ahead(const Lookup& lookup) const {
    constexpr int64_t max_read_ahead_bytes = int64_t{32} << 20;
    const int64_t buffered_bytes = std::ssize(lookup.results_.pages) * page_bytes_;
    if (buffered_bytes == 0) return true;
    return buffered_bytes < max_read_ahead_bytes && HostPage::can_allocate(budget_, page_bytes_);
}

void PageReader::process_next_page(Lookup& lookup, std::unique_lock<std::mutex>& lock) {
    const int index = lookup.next_index_++;
    const bool is_resident = index < lookup.resident_count_;
    std::list<HostPage> page;
    bool found = false;
    read_start_time_ = Clock::now();
    lock.unlock();
    try {
        const PageId& id = lookup.page_ids_[index];
        found = is_resident ? store_.touch_page(id)
                            : store_.read_page(id, page.emplace_back(budget_, page_bytes_).get_bytes());
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): treated as a cache miss
    }
    lock.lock();
    read_start_time_.reset();
    if (found) {
        if (!lookup.is_cancelled_) lookup.results_.pages.splice(lookup.results_.pages.end(), page);
    } else if (is_resident) {
        lookup.results_.first_missing = index;
        lookup.next_index_ = lookup.resident_count_;
    } else {
        lookup.next_index_ = static_cast<int>(lookup.page_ids_.size());
    }
}

}  // namespace runnel
