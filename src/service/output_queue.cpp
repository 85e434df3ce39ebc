#include "service/output_queue.h"

#include <format>
#include <utility>

namespace runnel {

void OutputQueue::reserve(int64_t bytes) {
    constexpr size_t max_stream_backlog = 32768;
    const std::lock_guard lock(mutex_);
    if (items_.size() >= max_stream_backlog) {
        throw std::runtime_error(std::format("the client has fallen {} tokens behind the stream", max_stream_backlog));
    }
    reservation_.grow_nonblocking(used_bytes_ + bytes);
    used_bytes_ += bytes;
}

void OutputQueue::push(std::list<QueuedOutput>& items) noexcept {
    {
        const std::lock_guard lock(mutex_);
        items_.splice(items_.end(), items);
    }
    not_empty_.notify_one();
}

std::list<QueuedOutput> OutputQueue::pop_all(std::chrono::steady_clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    not_empty_.wait_until(lock, deadline, [this] { return !items_.empty(); });
    return std::exchange(items_, {});
}

void OutputQueue::release(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    used_bytes_ -= bytes;
}

int64_t OutputQueue::get_reserved_bytes() const {
    const std::lock_guard lock(mutex_);
    return reservation_.size_bytes();
}

}  // namespace runnel
