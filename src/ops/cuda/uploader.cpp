#include "ops/cuda/uploader.h"

#include <algorithm>
#include <cstring>

namespace runnel::cuda {

void Uploader::upload(std::byte* destination, std::span<const std::byte> bytes) {
    for (size_t size = 0; !bytes.empty(); destination += size, bytes = bytes.subspan(size)) {
        size = std::min(bytes.size(), capacity_bytes);
        if (used_bytes_ + size > capacity_bytes) {
            RUNNEL_DRIVER(cuStreamSynchronize, stream_);
            reset();
        }
        std::byte* const pinned_copy = static_cast<std::byte*>(pinned_.get()) + used_bytes_;
        std::memcpy(pinned_copy, bytes.data(), size);
        used_bytes_ += size;
        RUNNEL_DRIVER(cuMemcpyHtoDAsync, to_device_pointer(destination), pinned_copy, size, stream_);
    }
}

}  // namespace runnel::cuda
