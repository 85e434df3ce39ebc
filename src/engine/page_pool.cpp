#include "engine/page_pool.h"

namespace runnel {

PagePool::PageIndex PagePool::allocate_page() {
    const PageIndex index = free_indices_.empty() ? page_count_ : *free_indices_.begin();
    if (index / pages_per_slab_ == std::ssize(slabs_)) slabs_.emplace_back();
    Slab& slab = slabs_[index / pages_per_slab_];
    if (slab.page_count == 0) {
        slab.buffer = Buffer(memory_, pages_per_slab_ * page_bytes_);
        ++slab_count_;
    }
    ++slab.page_count;
    ++page_count_;
    free_indices_.erase(index);
    return index;
}

void PagePool::release_page(PageIndex index) noexcept {
    free_indices_.insert(index);
    --page_count_;
    Slab& slab = slabs_[index / pages_per_slab_];
    if (--slab.page_count > 0) return;
    slab.buffer = {};
    --slab_count_;
}

}  // namespace runnel
