#include "engine/disk/page_writer.h"

namespace runnel {

PageWriter::PageWriter(DiskPageStore& store, MemoryBudget& budget, int64_t page_bytes)
    : store_(store),
      budget_(budget),
      page_bytes_(page_bytes),
      reclaimer_(budget, [this](int64_t /*bytes*/) { drop_queue_if_stalled(); }),
      thread_([this] { run_loop(); }) {}

PageWriter::~PageWriter() {
    const std::lock_guard lock(mutex_);
    shutdown_deadline_ = Clock::now() + std::chrono::seconds(5);
    wakeup_.notify_one();
}

bool PageWriter::try_enqueue(const PageId& id, Memory& memory, const std::byte* page) {
    std::unique_lock lock(mutex_);
    if (queued_hashes_.contains(id.hash)) return true;
    if ((std::ssize(queue_) + 1) * page_bytes_ > max_queued_bytes) return false;
    lock.unlock();
    if (!HostPage::can_allocate(budget_, page_bytes_)) return false;
    QueuedPage queued{id, HostPage(budget_, page_bytes_)};
    memory.download(queued.page.get_bytes().data(), page, page_bytes_);
    lock.lock();
    queued_hashes_.insert(id.hash);
    queue_.push_back(std::move(queued));
    wakeup_.notify_one();
    return true;
}

void PageWriter::run_loop() {
    while (true) {
        std::unique_lock lock(mutex_);
        wakeup_.wait(lock, [this] { return shutdown_deadline_ || !queue_.empty(); });
        if (queue_.empty() || (shutdown_deadline_ && Clock::now() > *shutdown_deadline_)) return;
        const QueuedPage next = std::move(queue_.front());
        queue_.pop_front();
        queued_hashes_.erase(next.id.hash);
        lock.unlock();
        save_page(next);
    }
}

/// Skips the write if another sequence or process has saved the page: reading wears a disk less than writing.
void PageWriter::save_page(const QueuedPage& queued) noexcept try {
    if (store_.touch_page(queued.id) && store_.read_page(queued.id, HostPage(budget_, page_bytes_).get_bytes())) return;
    store_.write_page(queued.id, queued.page.get_bytes());
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next sequence to use the page requeues it
}

/// Called under memory pressure. Keeps the queue if its oldest page has waited less than 1 s, since it will drain soon.
void PageWriter::drop_queue_if_stalled() {
    const std::lock_guard lock(mutex_);
    if (queue_.empty() || Clock::now() - queue_.front().enqueue_time < std::chrono::seconds(1)) return;
    queue_.clear();
    queued_hashes_.clear();
}

}  // namespace runnel
