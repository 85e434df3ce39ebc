#pragma once

#include <cstddef>
#include <stop_token>
#include <string>

#include "base/memory_budget.h"

// Per-request memory accounting. Parsers and decoders charge their allocations to the calling thread's RequestMemory,
// so they need no reference to the request. Charges outside a request are ignored.
namespace runnel {

/// Call before an allocation proportional to a request's input. May block, and throws MemoryBudgetExceeded.
void charge_memory(size_t bytes);
void refund_memory(size_t bytes) noexcept;

/// Appends `suffix` to `text` and charges any growth in capacity.
void append_charged(std::string& text, std::string_view suffix);

/// Refunds, on destruction, the bytes that were charged during its lifetime.
class MemoryScope {
public:
    MemoryScope();
    ~MemoryScope();
    MemoryScope(const MemoryScope&) = delete;
    MemoryScope& operator=(const MemoryScope&) = delete;

private:
    int64_t initial_charged_bytes_;
};

/// Accounts this thread's charges to a new request. The request's memory must be freed before the destructor runs.
class RequestMemory {
public:
    /// `stop` cancels a wait for memory.
    explicit RequestMemory(std::stop_token stop, MemoryBudget& budget = MemoryBudget::get_global());
    ~RequestMemory();
    RequestMemory(const RequestMemory&) = delete;
    RequestMemory& operator=(const RequestMemory&) = delete;

    /// Shrinks this thread's reservation to the charged bytes, marks them as allocated and returns their number.
    static int64_t commit_charges();

private:
    friend class MemoryScope;
    friend void charge_memory(size_t bytes);
    friend void refund_memory(size_t bytes) noexcept;
    static thread_local RequestMemory* current;

    MemoryBudget& budget_;
    std::stop_token stop_;
    MemoryReservation reservation_;
    int64_t charged_bytes_ = 0;
    RequestMemory* outer_;  ///< the enclosing request, if a callback started this one
};

}  // namespace runnel
