#pragma once

#include <span>

#include "ops/cuda/driver.h"

namespace runnel::cuda {

/// Copies to the GPU through a pinned buffer, because a copy from pageable memory may synchronize the stream.
class Uploader {
public:
    Uploader(const Device& device, CUstream stream)
        : stream_(stream), pinned_(device.allocate_pinned(capacity_bytes)) {}

    /// Requires a Device::ContextGuard. `bytes` may be reused on return. Blocks only if the pinned buffer is full.
    void upload(std::byte* destination, std::span<const std::byte> bytes);
    /// Marks the pinned buffer as empty. The stream must have been synchronized.
    void reset() { used_bytes_ = 0; }

    static constexpr size_t capacity_bytes = size_t{16} << 20;

private:
    CUstream stream_;
    std::shared_ptr<void> pinned_;
    size_t used_bytes_ = 0;
};

}  // namespace runnel::cuda
