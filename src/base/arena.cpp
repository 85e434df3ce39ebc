#include "base/arena.h"

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/file.h"
#include "base/os/os.h"

namespace runnel {

Arena::~Arena() {
    for (const std::span<std::byte> mapping : mappings_) os::unmap_memory(mapping);
}

std::byte* Arena::allocate(size_t size) {
    constexpr size_t huge_page_bytes = size_t{2} << 20;
    constexpr size_t min_mapping_bytes = size_t{128} << 20;  // untouched pages use no physical memory
    size = round_up<size_t>(size, 64);
    if (size > unallocated_.size()) {
        const size_t usable_bytes = round_up(std::max(size, min_mapping_bytes), huge_page_bytes);
        const size_t mapped_bytes = usable_bytes + huge_page_bytes;
        const std::span<std::byte> mapping = os::map_memory(mapped_bytes);
        if (mapping.empty()) throw_error("not enough memory: the system failed to map {}", format_bytes(mapped_bytes));
        mappings_.push_back(mapping);
        const auto address = reinterpret_cast<uintptr_t>(mapping.data());
        unallocated_ = mapping.subspan(round_up<uintptr_t>(address, huge_page_bytes) - address, usable_bytes);
    }
    std::byte* const result = unallocated_.data();
    unallocated_ = unallocated_.subspan(size);
    return result;
}

}  // namespace runnel
