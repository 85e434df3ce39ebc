#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace runnel {

/// Bump allocator of zeroed, cache-line-aligned memory that is freed with the arena. Uses huge pages where available:
/// decoding reads every weight per token, so 4 KiB pages cause a TLB miss every few hundred nanoseconds.
class Arena {
public:
    Arena() = default;
    ~Arena();
    Arena(const Arena&) = delete;
    Arena& operator=(const Arena&) = delete;

    std::byte* allocate(size_t size);

private:
    std::vector<std::span<std::byte>> mappings_;
    std::span<std::byte> unallocated_;
};

}  // namespace runnel
