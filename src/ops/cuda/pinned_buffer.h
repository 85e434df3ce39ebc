#pragma once

#include <bit>

#include "ops/cuda/driver.h"

namespace runnel::cuda {

/// Page-locked host memory for asynchronous downloads. Grows to the largest requested size.
class PinnedBuffer {
public:
    /// Returns storage for `size` bytes with unspecified content.
    void* reserve(const Device& device, size_t size) {
        if (size > capacity_) {
            bytes_ = device.allocate_pinned(std::bit_ceil(size));
            capacity_ = std::bit_ceil(size);
        }
        return bytes_.get();
    }

    template <typename Value>
    Value* data() const {
        return static_cast<Value*>(bytes_.get());
    }

private:
    std::shared_ptr<void> bytes_;
    size_t capacity_ = 0;
};

}  // namespace runnel::cuda
