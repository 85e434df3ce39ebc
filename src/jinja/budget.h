#pragma once

#include <cstddef>
#include <memory>

namespace runnel::jinja {

// Templates come from downloaded files, so every resource that a template can consume has a limit.
constexpr size_t max_source_bytes = size_t{1} << 20;
constexpr size_t max_text_bytes = size_t{64} << 20;  ///< per string, including the output
constexpr size_t max_items = size_t{1} << 20;        ///< per list or mapping
constexpr size_t max_arguments = 256;                ///< per call; also bounds `map('map', 'map', ...)`
constexpr int max_nesting_depth = 256;               ///< applies to syntax trees and to values

struct Limits {
    size_t max_steps = 50'000'000;         ///< one step is an expression, an item or a few dozen bytes
    size_t max_bytes = size_t{512} << 20;  ///< total size of the values alive at one time
};

/// The total size of the live Reservations.
struct ReservedBytes {
    size_t limit = 0;
    size_t current = 0;
    size_t peak = 0;  ///< the maximum of `current`, already charged to the thread's RequestMemory
};

/// Counts this thread's work and allocated values against `limits` during its lifetime. It is thread-local, so filters
/// and methods need no budget parameter. Without a Budget nothing is counted. A nested Budget shares the byte count and
/// byte limit of the outer one.
class Budget {
public:
    explicit Budget(const Limits& limits);
    ~Budget() { current = outer_; }
    Budget(const Budget&) = delete;
    Budget& operator=(const Budget&) = delete;

    static void charge_steps(size_t step_count);

    /// Charges for one pass over `byte_count` bytes at memcpy speed.
    static void charge_scan(size_t byte_count) { charge_steps(1 + byte_count / 64); }

private:
    friend class Reservation;
    static thread_local Budget* current;

    Limits limits_;
    size_t step_count_ = 0;
    std::shared_ptr<ReservedBytes> reserved_;  ///< shared, because a value may outlive the budget
    Budget* outer_;
};

/// Counts `byte_count` bytes against the current Budget during its lifetime.
class Reservation {
public:
    explicit Reservation(size_t byte_count);
    ~Reservation();
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;

private:
    std::shared_ptr<ReservedBytes> reserved_;
    size_t byte_count_;
};

/// Throws Error if `count` exceeds max_items.
void check_item_count(size_t count);

/// Increments `depth` during its lifetime. Throws Error if `depth` would exceed `max_depth`.
class DepthGuard {
public:
    DepthGuard(int& depth, int max_depth);
    ~DepthGuard() { --depth_; }
    DepthGuard(const DepthGuard&) = delete;
    DepthGuard& operator=(const DepthGuard&) = delete;

private:
    int& depth_;
};

/// Throws Error if `depth` exceeds `max_depth`.
void check_depth(int depth, int max_depth = max_nesting_depth);

}  // namespace runnel::jinja
