#pragma once

#include <memory>
#include <span>

#include "base/memory_budget.h"

namespace runnel {

/// A host copy of a KV cache page that is being written to or read from disk.
class HostPage {
public:
    HostPage(MemoryBudget& budget, int64_t size)
        : reservation_(budget, size), bytes_(std::make_unique_for_overwrite<std::byte[]>(size)) {}

    /// Evictable pages may fill the budget, so these few short-lived pages may use a quarter of its margin.
    static bool can_allocate(MemoryBudget& budget, int64_t size) {
        return budget.get_available_bytes(size) + MemoryBudget::headroom_bytes / 4 >= size;
    }

    std::span<std::byte> get_bytes() const { return {bytes_.get(), static_cast<size_t>(reservation_.size_bytes())}; }

private:
    MemoryReservation reservation_;
    std::unique_ptr<std::byte[]> bytes_;
};

}  // namespace runnel
