#pragma once

#include <span>
#include <utility>
#include <vector>

#include "ops/cuda/launch_queue.h"
#include "ops/cuda/pinned_buffer.h"
#include "ops/cuda/uploader.h"
#include "ops/memory.h"

namespace runnel::cuda {

using Event = std::shared_ptr<CUevent_st>;

/// GPU memory and a CUDA stream that orders all work. Kernel launches are deferred until another operation depends on
/// them, so that a step reaches the GPU as one upload and one graph launch.
class Stream final : public Memory {
public:
    Stream();
    ~Stream() override;

    const Device& get_device() const { return device_; }

    std::byte* allocate(size_t size) override;
    void release(std::byte* bytes) noexcept override;
    int64_t get_available_bytes() override;
    void fill_zero(void* destination, size_t size) override;
    void copy(void* destination, const void* source, size_t size) override;
    void upload(void* destination, const void* source, size_t size) override;
    void download(void* destination, const void* source, size_t size) override;
    /// Downloads `size` bytes into a pinned host buffer, which is valid until the next call.
    void* download_pinned(const void* source, size_t size);
    /// Like download(), but returns at once. `destination` must be pinned; an event tells when it is filled.
    void start_download(void* destination, const void* source, size_t size);

    Event create_event();
    void record_event(const Event& event);
    /// Waits for the operations before the last record_event() of `event`.
    void wait_for_event(const Event& event);

    template <typename Arguments>
    void launch(const Kernel<Arguments>& kernel, int64_t block_count, const Arguments& arguments) {
        launch_queue_.add(kernel, block_count, arguments);
    }
    LaunchQueue& get_launch_queue() { return launch_queue_; }

    /// Returns a read-only device copy of a small `table`, valid until the next download. Equal tables share a copy.
    template <typename Value>
    const Value* stage_table(std::span<const Value> table) {
        return reinterpret_cast<const Value*>(stage_shared(std::as_bytes(table)));
    }
    /// Returns an unshared device copy of `table`, which kernels may write.
    std::byte* stage_writable(std::span<const std::byte> table);

    /// Returns a counter that increases when the tables staged so far become invalid for new launches.
    int64_t get_table_epoch() const { return table_epoch_; }

private:
    /// Submits the pending launches, then calls enqueue(stream).
    template <typename Enqueue>
    void enqueue_in_order(const Enqueue& enqueue) {
        const Device::ContextGuard guard(device_);
        upload_staged();
        launch_queue_.submit();
        enqueue(stream_.get());
    }

    const std::byte* stage_shared(std::span<const std::byte> table);
    void upload_staged();
    void flush_tables();

    Device device_;
    std::shared_ptr<CUstream_st> stream_;
    std::shared_ptr<CUmemPoolHandle_st> pool_;
    LaunchQueue launch_queue_;
    Uploader uploader_;
    PinnedBuffer pinned_;

    std::vector<std::byte> staged_;  ///< host copy of the used part of the last staging buffer
    size_t uploaded_bytes_ = 0;
    int64_t table_epoch_ = 0;
    std::vector<std::pair<size_t, size_t>> shared_tables_;  ///< (offset in staged_, size in bytes)
    std::vector<Buffer> staging_buffers_;                   ///< replaced buffers are kept until the next download
};

}  // namespace runnel::cuda
