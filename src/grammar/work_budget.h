#pragma once

#include <algorithm>
#include <cstddef>

#include "base/error.h"
#include "base/request_memory.h"

namespace runnel::grammar {

constexpr size_t bytes_per_work_unit = 32;

/// Bounds the time and memory that compiling an untrusted schema takes. A work unit is about one small allocation.
class WorkBudget {
public:
    /// Units spent from this budget are also spent from `parent`.
    explicit WorkBudget(size_t max_units, WorkBudget* parent = nullptr) : max_units_(max_units), parent_(parent) {}

    /// Throws Error once the total exceeds `max_units`, and on every later call.
    void spend_units(size_t units) {
        units = std::min(units, max_units_ + 1 - spent_units_);  // rejected work is not charged to the parent
        spent_units_ += units;
        if (parent_) parent_->spend_units(units);
        if (spent_units_ > max_units_)
            throw_error("too complex: compilation exceeded the limit of {} work units", max_units_);
        if (!parent_) charge_memory(units * bytes_per_work_unit);
    }

    size_t get_spent_units() const { return spent_units_; }

private:
    size_t max_units_;
    size_t spent_units_ = 0;
    WorkBudget* parent_;
};

}  // namespace runnel::grammar
