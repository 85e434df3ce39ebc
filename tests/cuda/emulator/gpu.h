#pragma once

// The emulated GPU's memory and task queue.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace emulator {

using TaskList = std::vector<std::function<void()>>;

/// Tasks run as late as CUDA allows, when the host synchronizes, and device memory is accessible only then. An
/// allocation is filled with NaNs and followed by padding, which must not change, and an inaccessible guard page.
class Gpu {
public:
    static Gpu& get_instance();

    /// Returns null if fewer than `size` bytes are available.
    std::byte* allocate(size_t size);
    void release(std::byte* bytes);
    size_t get_used_bytes() const { return used_bytes_; }
    /// Returns the peak usage, because the pool never releases freed memory.
    size_t get_reserved_bytes() const { return reserved_bytes_; }
    size_t get_free_bytes() const { return capacity_bytes_ - reserved_bytes_; }
    /// Aborts unless the `size` bytes at `start` are within one allocation.
    void check_range(const void* start, size_t size) const;

    void enqueue(std::function<void()> task);
    /// Enqueues `kernel`, or adds it to the graph that is being captured.
    void launch(std::function<void()> kernel);
    /// Runs the first `task_count` tasks that were ever enqueued, and leaves later ones pending.
    void synchronize(size_t task_count = SIZE_MAX);
    size_t count_enqueued_tasks() const { return finished_task_count_ + queue_.size(); }

    std::recursive_mutex mutex;
    std::optional<TaskList> captured_launches;  ///< has a value during graph capture

private:
    struct Allocation {
        std::span<std::byte> pages;  ///< excludes the guard page
        size_t size;
    };

    Gpu();
    void protect_all(int protection) const;

    size_t capacity_bytes_;
    size_t used_bytes_ = 0;
    size_t reserved_bytes_ = 0;
    std::map<const std::byte*, Allocation> allocations_;
    TaskList queue_;
    size_t finished_task_count_ = 0;
};

/// Appends a line to the file that EMULATED_GPU_TRACE names, if any.
void write_trace(const std::string& line);

/// Returns whether the calling thread has a current CUDA context.
bool has_context();

}  // namespace emulator
