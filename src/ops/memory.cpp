#include "ops/memory.h"

#include <cstring>
#include <new>

#include "base/memory_budget.h"

namespace runnel {

constexpr std::align_val_t cache_line_alignment{64};

std::shared_ptr<Buffer> Memory::create_scratch() {
    auto buffer = std::make_shared<Buffer>();
    std::erase_if(scratch_buffers_, [](const std::weak_ptr<Buffer>& entry) { return entry.expired(); });
    scratch_buffers_.push_back(buffer);
    return buffer;
}

int64_t Memory::count_scratch_bytes() const noexcept {
    size_t bytes = 0;
    for (const std::weak_ptr<Buffer>& entry : scratch_buffers_)
        if (const std::shared_ptr<Buffer> buffer = entry.lock()) bytes += buffer->size();
    return static_cast<int64_t>(bytes);
}

void Memory::release_scratch() noexcept {
    for (const std::weak_ptr<Buffer>& entry : scratch_buffers_)
        if (const std::shared_ptr<Buffer> buffer = entry.lock()) *buffer = {};
}

std::byte* HostMemory::allocate(size_t size) {
    // An allocation above the cgroup limit would succeed, and the process would be killed on touching the memory.
    constexpr int64_t min_checked_bytes = int64_t{4} << 20;
    const auto bytes = static_cast<int64_t>(size);
    if (bytes >= min_checked_bytes && bytes + MemoryBudget::headroom_bytes / 4 > get_available_bytes())
        throw std::bad_alloc();
    return static_cast<std::byte*>(::operator new(size, cache_line_alignment));
}

void HostMemory::release(std::byte* bytes) noexcept {
    ::operator delete(bytes, cache_line_alignment);
}

int64_t HostMemory::get_available_bytes() {
    return query_available_memory();
}

void HostMemory::fill_zero(void* destination, size_t size) {
    if (size > 0) std::memset(destination, 0, size);
}

void HostMemory::copy(void* destination, const void* source, size_t size) {
    if (size > 0) std::memcpy(destination, source, size);
}

}  // namespace runnel
