#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include "base/memory_budget.h"
#include "service/requests.h"

namespace runnel {

/// An event whose output bytes have not been parsed yet.
struct QueuedOutput {
    OutputEvent event;
    std::string output;
    std::exception_ptr failure;  ///< set for FinishReason::Failed
    int64_t reserved_bytes = 0;
};

/// Passes a request's events from the engine thread to the request's thread, and reserves memory for unsent events.
class OutputQueue {
public:
    /// Throws MemoryBudgetExceeded, or std::runtime_error if a streaming client has fallen too far behind.
    void reserve(int64_t bytes);
    /// Does not allocate, so the finish event can always be delivered.
    void push(std::list<QueuedOutput>& items) noexcept;

    /// Waits for items and returns all of them, or an empty list at `deadline`.
    std::list<QueuedOutput> pop_all(std::chrono::steady_clock::time_point deadline);
    /// Makes the reserved bytes of a sent item available for reuse.
    void release(int64_t bytes);

    int64_t get_reserved_bytes() const;

private:
    mutable std::mutex mutex_;
    std::condition_variable not_empty_;
    std::list<QueuedOutput> items_;
    int64_t used_bytes_ = 0;
    MemoryReservation reservation_{MemoryBudget::get_global(), 0};
};

}  // namespace runnel
