#include "jinja/budget.h"

#include "base/error.h"
#include "base/request_memory.h"

namespace runnel::jinja {

thread_local Budget* Budget::current = nullptr;

Budget::Budget(const Limits& limits)
    : limits_(limits),
      reserved_(current ? current->reserved_ : std::make_shared<ReservedBytes>(ReservedBytes{limits.max_bytes})),
      outer_(current) {
    current = this;
}

void Budget::charge_steps(size_t step_count) {
    if (current == nullptr) return;
    current->step_count_ += step_count;
    if (current->step_count_ > current->limits_.max_steps)
        throw_error("rendering takes more than {} steps", current->limits_.max_steps);
}

Reservation::Reservation(size_t byte_count) : byte_count_(byte_count + 32) {  // 32 bytes of allocation overhead
    if (Budget::current == nullptr) return;
    ReservedBytes& reserved = *Budget::current->reserved_;
    const size_t total_bytes = reserved.current + byte_count_;
    if (total_bytes > reserved.limit) throw_error("rendering needs more than {} MiB of memory", reserved.limit >> 20);
    if (total_bytes > reserved.peak) {
        charge_memory(total_bytes - reserved.peak);
        reserved.peak = total_bytes;
    }
    reserved.current = total_bytes;
    reserved_ = Budget::current->reserved_;
}

Reservation::~Reservation() {
    if (reserved_) reserved_->current -= byte_count_;
}

void check_item_count(size_t count) {
    if (count > max_items) throw_error("a list or mapping would have more than {} items", max_items);
}

DepthGuard::DepthGuard(int& depth, int max_depth) : depth_(depth) {
    check_depth(depth + 1, max_depth);
    ++depth_;
}

void check_depth(int depth, int max_depth) {
    if (depth > max_depth) throw_error("nesting or recursion is deeper than {} levels", max_depth);
}

}  // namespace runnel::jinja
