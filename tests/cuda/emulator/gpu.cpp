#include "gpu.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>
#include <utility>

#include <sys/mman.h>
#include <unistd.h>

#include "base/arithmetic.h"
#include "block.h"

namespace emulator {
namespace {

constexpr size_t allocation_alignment = 256;
constexpr std::byte poison_byte{0xFF};

size_t get_page_size() {
    return static_cast<size_t>(getpagesize());
}

}  // namespace

void write_trace(const std::string& line) {
    if (const char* const path = std::getenv("EMULATED_GPU_TRACE")) std::ofstream(path, std::ios::app) << line << '\n';
}

Gpu::Gpu() {
    const char* const mebibytes = std::getenv("EMULATED_GPU_MIB");
    capacity_bytes_ = (mebibytes != nullptr ? std::stoul(mebibytes) : 4096) << 20;
}

Gpu& Gpu::get_instance() {
    static Gpu& gpu = *new Gpu;
    return gpu;
}

std::byte* Gpu::allocate(size_t size) {
    if (size > capacity_bytes_ - used_bytes_) return nullptr;
    const size_t mapped_bytes = runnel::round_up(size, get_page_size());
    auto* const pages = static_cast<std::byte*>(
        mmap(nullptr, mapped_bytes + get_page_size(), PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (pages == MAP_FAILED) return nullptr;
    std::fill_n(pages, mapped_bytes, poison_byte);
    mprotect(pages, mapped_bytes + get_page_size(), PROT_NONE);
    std::byte* const bytes = pages + mapped_bytes - runnel::round_up(size, allocation_alignment);
    allocations_[bytes] = {{pages, mapped_bytes}, size};
    used_bytes_ += size;
    reserved_bytes_ = std::max(reserved_bytes_, used_bytes_);
    return bytes;
}

void Gpu::release(std::byte* bytes) {
    if (!allocations_.contains(bytes)) report_violation("attempt to free device memory that is not allocated");
    used_bytes_ -= allocations_[bytes].size;
    enqueue([this, bytes] {
        const auto [pages, size] = allocations_.extract(bytes).mapped();
        const auto is_written = [](std::byte value) { return value != poison_byte; };
        if (std::any_of(pages.data(), bytes, is_written) ||
            std::any_of(bytes + size, pages.data() + pages.size(), is_written)) {
            report_violation("a kernel wrote outside its buffer");
        }
        munmap(pages.data(), pages.size() + get_page_size());
    });
}

void Gpu::check_range(const void* start, size_t size) const {
    const auto* const bytes = static_cast<const std::byte*>(start);
    const auto after = allocations_.upper_bound(bytes);
    if (after == allocations_.begin() || bytes + size > std::prev(after)->first + std::prev(after)->second.size) {
        report_violation("a range of device memory is not within an allocation");
    }
}

void Gpu::enqueue(std::function<void()> task) {
    if (captured_launches) report_violation("only launches may be captured in a graph");
    queue_.push_back(std::move(task));
}

void Gpu::launch(std::function<void()> kernel) {
    (captured_launches ? *captured_launches : queue_).push_back(std::move(kernel));
}

void Gpu::synchronize(size_t task_count) {
    if (captured_launches) report_violation("the host synchronizes during graph capture");
    protect_all(PROT_READ | PROT_WRITE);
    const size_t run_count =
        std::clamp(task_count, finished_task_count_, count_enqueued_tasks()) - finished_task_count_;
    for (const std::function<void()>& task : std::span(queue_).first(run_count)) task();
    queue_.erase(queue_.begin(), queue_.begin() + static_cast<ptrdiff_t>(run_count));
    finished_task_count_ += run_count;
    protect_all(PROT_NONE);
}

void Gpu::protect_all(int protection) const {
    for (const auto& [bytes, allocation] : allocations_)
        mprotect(allocation.pages.data(), allocation.pages.size(), protection);
}

}  // namespace emulator
