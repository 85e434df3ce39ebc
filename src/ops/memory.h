#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/error.h"

namespace runnel {

class Buffer;

/// The counterpart of std::bad_alloc for a device with its own memory. Freeing caches may let a retry succeed.
class OutOfDeviceMemory : public Error {
public:
    using Error::Error;
};

/// Device memory for weights, activations and caches. Only the owning device may dereference its pointers. Calls are
/// ordered with the device's operations.
class Memory {
public:
    virtual ~Memory() = default;

    /// Returns `size` uninitialized bytes, aligned to a cache line.
    virtual std::byte* allocate(size_t size) = 0;
    virtual void release(std::byte* bytes) noexcept = 0;
    virtual int64_t get_available_bytes() = 0;

    virtual void fill_zero(void* destination, size_t size) = 0;
    virtual void copy(void* destination, const void* source, size_t size) = 0;
    /// Copies host memory to the device. The caller may modify `source` as soon as the call returns.
    virtual void upload(void* destination, const void* source, size_t size) = 0;
    /// Copies device memory to the host, after waiting for all earlier operations.
    virtual void download(void* destination, const void* source, size_t size) = 0;

    /// Returns an empty buffer whose memory release_scratch() frees.
    std::shared_ptr<Buffer> create_scratch();
    int64_t count_scratch_bytes() const noexcept;
    /// Must not be called during a forward pass.
    void release_scratch() noexcept;

private:
    std::vector<std::weak_ptr<Buffer>> scratch_buffers_;
};

class HostMemory final : public Memory {
public:
    std::byte* allocate(size_t size) override;
    void release(std::byte* bytes) noexcept override;
    int64_t get_available_bytes() override;
    void fill_zero(void* destination, size_t size) override;
    void copy(void* destination, const void* source, size_t size) override;
    void upload(void* destination, const void* source, size_t size) override { copy(destination, source, size); }
    void download(void* destination, const void* source, size_t size) override { copy(destination, source, size); }
};

/// Owns an allocation in a Memory, which must outlive the buffer.
class Buffer {
public:
    Buffer() = default;
    Buffer(Memory& memory, size_t size) : bytes_(memory.allocate(size), {&memory}), size_(size) {}

    static Buffer make_zeroed(Memory& memory, size_t size) {
        Buffer buffer(memory, size);
        memory.fill_zero(buffer.data(), size);
        return buffer;
    }

    template <typename Value = std::byte>
    Value* data() const {
        return reinterpret_cast<Value*>(bytes_.get());
    }
    size_t size() const { return size_; }

private:
    struct Deleter {
        void operator()(std::byte* bytes) const { memory->release(bytes); }
        Memory* memory;
    };

    std::unique_ptr<std::byte, Deleter> bytes_;
    size_t size_ = 0;
};

/// Temporary device storage, valid for one forward pass. Grows to the largest requested size.
template <typename Value>
class Scratch {
public:
    explicit Scratch(Memory& memory) : memory_(memory) {}

    /// Returns storage for `count` values with unspecified content.
    Value* reserve(size_t count) {
        if (count * sizeof(Value) > buffer_->size()) {
            *buffer_ = {};  // freeing first lowers peak memory
            *buffer_ = Buffer(memory_, count * sizeof(Value));
        }
        return buffer_->data<Value>();
    }

private:
    Memory& memory_;
    std::shared_ptr<Buffer> buffer_ = memory_.create_scratch();
};

}  // namespace runnel
