#pragma once

#include <algorithm>
#include <cstddef>

#include "base/error.h"

namespace runnel::grammar {

/// A sequence has exceeded a limit of its constraint. The request's schema or grammar is the cause.
class ConstraintLimitError : public Error {
public:
    using Error::Error;
};

[[noreturn]] inline void throw_too_ambiguous() {
    throw ConstraintLimitError(
        "the text has too many parses; the grammar or schema is too ambiguous for a decoding step's work limit");
}

/// A token bucket for the work that one sequence's constraint does during decode steps, in addition to one
/// traversal of the vocabulary per mask. A unit is one Earley item.
class StepBudget {
public:
    static constexpr size_t max_burst_units = 600'000;
    static constexpr size_t units_per_token = 6'000;

    explicit StepBudget(size_t units = max_burst_units) : available_units_(units) {}

    /// Throws ConstraintLimitError if fewer than `units` are available.
    void spend_units(size_t units) {
        if (units > available_units_) throw_too_ambiguous();
        available_units_ -= units;
    }

    /// Called once per generated token.
    void refill() { available_units_ = std::min(available_units_ + units_per_token, max_burst_units); }

private:
    size_t available_units_;
};

}  // namespace runnel::grammar
