#pragma once

#include <memory>
#include <set>
#include <vector>

#include "ops/memory.h"

namespace runnel {

/// Allocates equally sized pages from slabs of device memory. A slab is freed when its last page is.
class PagePool {
public:
    /// Page i is entry i % pages_per_slab of slab i / pages_per_slab.
    using PageIndex = int;

    PagePool(Memory& memory, int64_t page_bytes, int pages_per_slab)
        : memory_(memory), page_bytes_(page_bytes), pages_per_slab_(pages_per_slab) {}

    /// Returns the lowest free index, so that the later slabs become empty. The page's content is unspecified.
    PageIndex allocate_page();
    void release_page(PageIndex index) noexcept;
    std::byte* get_address(PageIndex index) const {
        return slabs_[index / pages_per_slab_].buffer.data() + index % pages_per_slab_ * page_bytes_;
    }

    Memory& get_memory() const { return memory_; }
    int64_t get_page_bytes() const { return page_bytes_; }
    int count_pages() const { return page_count_; }
    /// Returns the size of the free pages in allocated slabs.
    int64_t count_free_bytes() const { return (int64_t{slab_count_} * pages_per_slab_ - page_count_) * page_bytes_; }

private:
    struct Slab {
        Buffer buffer;  ///< empty if page_count is 0
        int page_count = 0;
    };

    Memory& memory_;
    int64_t page_bytes_;
    int pages_per_slab_;
    std::vector<Slab> slabs_;
    std::set<PageIndex> free_indices_;  ///< those below the highest index so far
    int page_count_ = 0;
    int slab_count_ = 0;
};

}  // namespace runnel
