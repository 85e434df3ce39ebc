#include "base/request_memory.h"

#include <algorithm>
#include <utility>

namespace runnel {

thread_local RequestMemory* RequestMemory::current = nullptr;

void charge_memory(size_t bytes) {
    RequestMemory* const request = RequestMemory::current;
    if (request == nullptr) return;
    request->reservation_.grow_to(request->charged_bytes_ + static_cast<int64_t>(bytes), request->stop_);
    request->charged_bytes_ += static_cast<int64_t>(bytes);
}

void refund_memory(size_t bytes) noexcept {
    constexpr int64_t slack_bytes = int64_t{64} << 10;
    RequestMemory* const request = RequestMemory::current;
    if (request == nullptr) return;
    request->charged_bytes_ -= std::min(static_cast<int64_t>(bytes), request->charged_bytes_);
    request->reservation_.shrink_to(request->charged_bytes_ + slack_bytes);
}

void append_charged(std::string& text, std::string_view suffix) {
    if (const size_t old_capacity = text.capacity(); text.size() + suffix.size() > old_capacity) {
        const size_t capacity = std::max(2 * old_capacity, text.size() + suffix.size());
        charge_memory(capacity);
        text.reserve(capacity);
        refund_memory(old_capacity);
    }
    text += suffix;
}

MemoryScope::MemoryScope()
    : initial_charged_bytes_(RequestMemory::current ? RequestMemory::current->charged_bytes_ : 0) {}

MemoryScope::~MemoryScope() {
    const RequestMemory* const request = RequestMemory::current;
    if (request) refund_memory(std::max<int64_t>(request->charged_bytes_ - initial_charged_bytes_, 0));
}

RequestMemory::RequestMemory(std::stop_token stop, MemoryBudget& budget)
    : budget_(budget), stop_(std::move(stop)), reservation_(budget, 0), outer_(std::exchange(current, this)) {}

RequestMemory::~RequestMemory() {
    current = outer_;
    reservation_.shrink_to(0);
    budget_.trim_heap();
}

int64_t RequestMemory::commit_charges() {
    if (current == nullptr) return 0;
    current->reservation_.shrink_to(current->charged_bytes_);
    return current->charged_bytes_;
}

}  // namespace runnel
