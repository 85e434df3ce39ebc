#include "base/memory_budget.h"

#include <algorithm>
#include <format>
#include <thread>
#include <utility>

#include "base/arithmetic.h"
#include "base/file.h"
#include "base/process_singleton.h"

namespace runnel {
namespace {

constexpr int64_t small_bytes = int64_t{256} << 10;  ///< reservations up to this size always succeed
constexpr int64_t large_bytes = int64_t{4} << 20;    ///< reservations from this size on query the system again
constexpr int64_t min_trim_bytes = int64_t{16} << 20;
/// Polling interval while waiting for memory. There is no notification when another process frees memory.
constexpr std::chrono::milliseconds poll_interval{10};

/// Rounds `bytes` up so that consecutive small charges rarely lock the budget.
int64_t round_up_reservation(int64_t bytes) {
    return round_up(bytes, bytes <= small_bytes ? small_bytes / 8 : 4 * small_bytes);
}

std::string format_budget_error(std::string_view subject, int64_t required_bytes, int64_t capacity_bytes,
                                int64_t available_bytes) {
    const auto format_size = [](int64_t bytes) { return format_bytes(std::max<int64_t>(bytes, 0)); };
    if (required_bytes > capacity_bytes) {
        return std::format("not enough memory: {} needs {}, and at most {} is available", subject,
                           format_size(required_bytes), format_size(capacity_bytes));
    }
    return std::format("not enough memory for now: {} needs {}, and other requests leave {}; try again shortly",
                       subject, format_size(required_bytes), format_size(available_bytes));
}

}  // namespace

MemoryBudgetExceeded::MemoryBudgetExceeded(std::string_view subject, int64_t required_bytes, int64_t capacity_bytes,
                                           int64_t available_bytes)
    : std::runtime_error(format_budget_error(subject, required_bytes, capacity_bytes, available_bytes)),
      is_retryable(required_bytes <= capacity_bytes) {}

MemoryBudget& MemoryBudget::get_global() {
    return get_process_singleton<MemoryBudget>();
}

void MemoryBudget::set_limit(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_bytes_ = bytes;
}

void MemoryBudget::set_evictable(int64_t idle_bytes, int64_t busy_bytes) {
    const std::lock_guard lock(mutex_);
    evictable_idle_bytes_ = idle_bytes;
    evictable_busy_bytes_ = busy_bytes;
}

bool MemoryBudget::is_bound_by_system() {
    const std::lock_guard lock(mutex_);
    return free_bytes_ - pending_bytes_ < limit_bytes_ - reserved_bytes_;
}

int64_t MemoryBudget::get_available_bytes(int64_t requested_bytes) {
    const std::lock_guard lock(mutex_);
    return update_available_bytes(requested_bytes);
}

int64_t MemoryBudget::get_capacity() {
    const std::lock_guard lock(mutex_);
    refresh_free_bytes();
    return get_cached_capacity();
}

int64_t MemoryBudget::get_reserved_bytes() {
    const std::lock_guard lock(mutex_);
    return reserved_bytes_;
}

void MemoryBudget::request_eviction(int64_t bytes) {
    const std::lock_guard lock(reclaimers_mutex_);
    for (const auto& evict : reclaimers_) evict(bytes);
}

void MemoryBudget::trim_heap() {
    std::unique_lock lock(mutex_);
    if (freed_since_trim_ < min_trim_bytes) return;
    freed_since_trim_ = 0;
    lock.unlock();
    os::release_free_memory();
}

void MemoryBudget::refresh_free_bytes() {
    free_bytes_ = std::min(query_available_bytes_(), INT64_MAX / 2) - headroom_bytes;
    allocated_since_query_ = freed_since_query_ = 0;
    query_time_ = Clock::now();
}

int64_t MemoryBudget::update_available_bytes(int64_t requested_bytes) {
    const auto age = Clock::now() - query_time_;
    const bool may_have_changed = freed_since_query_ + allocated_since_query_ > 0 || age >= poll_interval;
    const bool needs_exact_value =
        allocated_since_query_ + requested_bytes >= large_bytes || get_cached_available() < requested_bytes;
    if (age >= refresh_interval_ || (needs_exact_value && may_have_changed)) refresh_free_bytes();
    if (free_bytes_ - pending_bytes_ < requested_bytes && freed_since_trim_ >= small_bytes) {
        freed_since_trim_ = 0;
        os::release_free_memory();  // the system still counts freed heap blocks as used
        refresh_free_bytes();
    }
    return get_cached_available();
}

MemoryReservation::MemoryReservation(MemoryBudget& budget, int64_t bytes) : budget_(&budget) {
    const std::lock_guard lock(budget.mutex_);
    resize(bytes, 0);
}

MemoryReservation& MemoryReservation::operator=(MemoryReservation&& other) noexcept {
    std::swap(budget_, other.budget_);
    std::swap(bytes_, other.bytes_);
    std::swap(pending_bytes_, other.pending_bytes_);
    return *this;
}

void MemoryReservation::resize(int64_t bytes, int64_t pending_bytes) {
    const int64_t allocated_bytes = std::max<int64_t>((bytes - pending_bytes) - (bytes_ - pending_bytes_), 0);
    const int64_t freed_bytes = std::max<int64_t>(bytes_ - bytes, 0);
    budget_->free_bytes_ -= allocated_bytes;
    budget_->allocated_since_query_ += allocated_bytes;
    budget_->freed_since_query_ += freed_bytes;
    budget_->freed_since_trim_ += freed_bytes;
    budget_->reserved_bytes_ += bytes - std::exchange(bytes_, bytes);
    budget_->pending_bytes_ += pending_bytes - std::exchange(pending_bytes_, pending_bytes);
}

MemoryBudgetExceeded MemoryReservation::make_budget_error(int64_t bytes) const {
    return {"the request so far", bytes, budget_->get_cached_capacity(), bytes_ + budget_->get_cached_available()};
}

void MemoryReservation::grow_to(int64_t bytes, const std::stop_token& stop) {
    if (bytes <= bytes_) return;
    bytes = round_up_reservation(bytes);
    const int64_t extra_bytes = bytes - bytes_;
    std::unique_lock lock(budget_->mutex_);
    resize(bytes_, 0);
    while (bytes > small_bytes && budget_->update_available_bytes(extra_bytes) < extra_bytes) {
        budget_->refresh_free_bytes();
        // This wait has no timeout, so it excludes busy memory, whose requests could be waiting for this one.
        const int64_t capacity = budget_->get_capacity_after(budget_->evictable_idle_bytes_);
        const bool would_deadlock = bytes_ > small_bytes && bytes > capacity - budget_->waiter_bytes_;
        if (bytes > capacity || would_deadlock || stop.stop_requested()) throw make_budget_error(bytes);
        const int64_t deficit_bytes = extra_bytes - budget_->get_cached_available();
        budget_->waiter_bytes_ += bytes_;
        lock.unlock();
        budget_->request_eviction(deficit_bytes);
        std::this_thread::sleep_for(poll_interval);
        lock.lock();
        budget_->waiter_bytes_ -= bytes_;
    }
    resize(bytes, extra_bytes);
}

void MemoryReservation::grow_nonblocking(int64_t bytes) {
    if (bytes <= bytes_) return;
    bytes = round_up_reservation(bytes);
    const int64_t extra_bytes = bytes - bytes_;
    const std::lock_guard lock(budget_->mutex_);
    if (bytes > small_bytes &&
        budget_->update_available_bytes(extra_bytes) + MemoryBudget::headroom_bytes / 2 < extra_bytes)
        throw make_budget_error(bytes);
    resize(bytes, extra_bytes);
}

void MemoryReservation::shrink_to(int64_t bytes) noexcept {
    if (bytes >= bytes_ && pending_bytes_ == 0) return;
    const std::lock_guard lock(budget_->mutex_);
    resize(std::min(bytes, bytes_), 0);
}

Reclaimer::Reclaimer(MemoryBudget& budget, std::function<void(int64_t)> evict) : budget_(budget) {
    const std::lock_guard lock(budget.reclaimers_mutex_);
    registration_ = budget.reclaimers_.insert(budget.reclaimers_.end(), std::move(evict));
}

Reclaimer::~Reclaimer() {
    const std::lock_guard lock(budget_.reclaimers_mutex_);
    budget_.reclaimers_.erase(registration_);
}

}  // namespace runnel
