#include "ops/cuda/stream.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/error.h"
#include "base/file.h"

namespace runnel::cuda {
namespace {

constexpr size_t min_table_bytes = 256;
constexpr size_t min_staging_bytes = size_t{1} << 20;

std::shared_ptr<CUstream_st> create_stream(const Device& device) {
    const Device::ContextGuard guard(device);
    CUstream stream = nullptr;
    RUNNEL_DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return device.wrap_handle(stream, [](CUstream created) { RUNNEL_DRIVER(cuStreamDestroy, created); });
}

/// Creates a pool that never returns memory to the driver, because every request allocates and frees KV cache pages.
std::shared_ptr<CUmemPoolHandle_st> create_pool(const Device& device) {
    const Device::ContextGuard guard(device);
    CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device.get_id();
    CUmemoryPool pool = nullptr;
    RUNNEL_DRIVER(cuMemPoolCreate, &pool, &properties);
    const auto owned = device.wrap_handle(pool, [](CUmemoryPool created) { RUNNEL_DRIVER(cuMemPoolDestroy, created); });
    cuuint64_t max_threshold = ~cuuint64_t{0};
    RUNNEL_DRIVER(cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &max_threshold);
    return owned;
}

}  // namespace

Stream::Stream()
    : stream_(create_stream(device_)),
      pool_(create_pool(device_)),
      launch_queue_(device_, stream_.get()),
      uploader_(device_, stream_.get()) {}

Stream::~Stream() {
    device_.run_cleanup([this] { flush_tables(); });
    staging_buffers_.clear();
    device_.run_cleanup([this] { RUNNEL_DRIVER(cuStreamSynchronize, stream_.get()); });
}

std::byte* Stream::allocate(size_t size) {
    const Device::ContextGuard guard(device_);
    CUdeviceptr address = 0;
    const CUresult result = RUNNEL_FIND(get_driver_library(), cuMemAllocFromPoolAsync)(
        &address, std::max<size_t>(size, 1), pool_.get(), stream_.get());
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        throw OutOfDeviceMemory(std::format("not enough GPU memory: requested {}, available {}; reduce -c, -np or -ub",
                                            format_bytes(static_cast<int64_t>(size)),
                                            format_bytes(get_available_bytes())));
    }
    check_driver("cuMemAllocFromPoolAsync", result);
    return std::bit_cast<std::byte*>(address);
}

/// Includes the pool's unused reserve, which the driver counts as allocated.
int64_t Stream::get_available_bytes() {
    const Device::ContextGuard guard(device_);
    const auto get_pool_bytes = [this](CUmemPool_attribute attribute) {
        cuuint64_t bytes = 0;
        RUNNEL_DRIVER(cuMemPoolGetAttribute, pool_.get(), attribute, &bytes);
        return static_cast<int64_t>(bytes);
    };
    return device_.query_free_bytes() + get_pool_bytes(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) -
           get_pool_bytes(CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
}

void Stream::release(std::byte* bytes) noexcept {
    device_.run_cleanup([&] {
        enqueue_in_order([&](CUstream stream) { RUNNEL_DRIVER(cuMemFreeAsync, to_device_pointer(bytes), stream); });
    });
}

void Stream::fill_zero(void* destination, size_t size) {
    if (size == 0) return;
    enqueue_in_order(
        [&](CUstream stream) { RUNNEL_DRIVER(cuMemsetD8Async, to_device_pointer(destination), 0, size, stream); });
}

void Stream::copy(void* destination, const void* source, size_t size) {
    if (size == 0) return;
    enqueue_in_order([&](CUstream stream) {
        RUNNEL_DRIVER(cuMemcpyDtoDAsync, to_device_pointer(destination), to_device_pointer(source), size, stream);
    });
}

void Stream::upload(void* destination, const void* source, size_t size) {
    const std::span bytes(static_cast<const std::byte*>(source), size);
    if (size > 0)
        enqueue_in_order([&](CUstream /*stream*/) { uploader_.upload(static_cast<std::byte*>(destination), bytes); });
}

void Stream::start_download(void* destination, const void* source, size_t size) {
    const Device::ContextGuard guard(device_);
    flush_tables();
    launch_queue_.submit_as_graph();
    if (size > 0) RUNNEL_DRIVER(cuMemcpyDtoHAsync, destination, to_device_pointer(source), size, stream_.get());
    if (staging_buffers_.size() > 1) staging_buffers_.erase(staging_buffers_.begin(), staging_buffers_.end() - 1);
}

void Stream::download(void* destination, const void* source, size_t size) {
    start_download(destination, source, size);
    const Device::ContextGuard guard(device_);
    RUNNEL_DRIVER(cuStreamSynchronize, stream_.get());
    uploader_.reset();
    device_.rethrow_deferred_error();
}

void* Stream::download_pinned(const void* source, size_t size) {
    void* const destination = pinned_.reserve(device_, size);
    download(destination, source, size);
    return destination;
}

Event Stream::create_event() {
    const Device::ContextGuard guard(device_);
    CUevent event = nullptr;
    RUNNEL_DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    return device_.wrap_handle(event, [](CUevent created) { RUNNEL_DRIVER(cuEventDestroy, created); });
}

void Stream::record_event(const Event& event) {
    enqueue_in_order([&](CUstream stream) { RUNNEL_DRIVER(cuEventRecord, event.get(), stream); });
}

void Stream::wait_for_event(const Event& event) {
    const Device::ContextGuard guard(device_);
    RUNNEL_DRIVER(cuEventSynchronize, event.get());
    device_.rethrow_deferred_error();
}

const std::byte* Stream::stage_shared(std::span<const std::byte> table) {
    if (table.empty()) return nullptr;
    for (const auto& [offset, size] : shared_tables_) {
        if (size == table.size() && std::memcmp(&staged_[offset], table.data(), size) == 0)
            return staging_buffers_.back().data() + offset;
    }
    const std::byte* const address = stage_writable(table);
    shared_tables_.emplace_back(address - staging_buffers_.back().data(), table.size());
    return address;
}

std::byte* Stream::stage_writable(std::span<const std::byte> table) {
    // A power-of-two capacity keeps the addresses of later tables, and so the cached graph, as a sequence grows.
    const size_t capacity = std::max(std::bit_ceil(table.size()), min_table_bytes);
    if (staging_buffers_.empty() || staged_.size() + capacity > staging_buffers_.back().size()) {
        const Device::ContextGuard guard(device_);
        Buffer larger(*this, std::max(2 * (staged_.size() + capacity), min_staging_bytes));
        flush_tables();
        staging_buffers_.push_back(std::move(larger));
    }
    const size_t offset = staged_.size();
    staged_.resize(offset + capacity);
    std::copy(table.begin(), table.end(), &staged_[offset]);
    return staging_buffers_.back().data() + offset;
}

void Stream::upload_staged() {
    if (uploaded_bytes_ == staged_.size()) return;
    uploader_.upload(staging_buffers_.back().data() + uploaded_bytes_, std::span(staged_).subspan(uploaded_bytes_));
    uploaded_bytes_ = staged_.size();
}

/// Uploads the staged tables and starts a new epoch at offset 0 of the last staging buffer.
void Stream::flush_tables() {
    upload_staged();
    staged_.clear();
    uploaded_bytes_ = 0;
    shared_tables_.clear();
    ++table_epoch_;
}

}  // namespace runnel::cuda
