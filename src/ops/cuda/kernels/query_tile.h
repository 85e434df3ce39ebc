#pragma once

#include "ops/cuda/kernels/kv_cache.h"

namespace runnel::cuda {

/// The score of a masked key. It is finite so that merging two empty results does not produce NaN.
constexpr float masked_score = -1e30F;

/// The scores of 16 queries for one page. MMA j gives a lane the keys 8 * quad_lane + 2 * j and the next one.
using PageScores = std::array<Accumulator, 4>;

/// Returns the offset in a page's keys of the lane's eight elements for MMA j and dimensions from 32 * segment on.
RUNNEL_DEVICE int get_key_index(int j, int segment, int row_stride) {
    const int position = 8 * (get_quad() / 2) + 2 * j + get_quad() % 2;
    return position * row_stride + 32 * segment + 8 * get_quad_lane();
}

/// Returns the offset in a page's values of the lane's eight elements for dimensions from 8 * n on.
RUNNEL_DEVICE int get_value_index(int n) {
    return (8 * n + get_quad()) * tokens_per_page + 8 * get_quad_lane();
}

/// A block's queries: the rows of a RowTile times query heads that share a KV head. A slot is one (row, head) pair. The
/// class reads only staged tables, so it may be used before await_inputs.
class QueryTile {
public:
    /// `index` is tile index * head_group_count + head group index.
    RUNNEL_DEVICE QueryTile(const AttendArgs& args, int index)
        : a_(args), rows_(a_.tiles[index / a_.head_group_count]) {
        const RowMetadata metadata = a_.metadata[rows_.first_row];
        pages_ = metadata.pages;
        attended_length_ = static_cast<int>(metadata.attended_length);
        first_visible_count_ = a_.is_causal != 0 ? metadata.position + 1 : attended_length_;
        const int groups_per_kv_head = a_.head_group_count / a_.cache.head_count;
        const int head_offset = index % groups_per_kv_head * a_.heads_per_tile;
        kv_head_ = index % a_.head_group_count / groups_per_kv_head;
        first_head_ = kv_head_ * a_.gqa_ratio + head_offset;
        head_count_ = min(a_.heads_per_tile, a_.gqa_ratio - head_offset);
    }

    RUNNEL_DEVICE int get_kv_head() const { return kv_head_; }
    RUNNEL_DEVICE int get_row(int slot) const { return rows_.first_row + slot / a_.heads_per_tile; }
    RUNNEL_DEVICE int get_head(int slot) const { return first_head_ + slot % a_.heads_per_tile; }
    RUNNEL_DEVICE bool is_used(int slot) const {
        return slot / a_.heads_per_tile < rows_.row_count && slot % a_.heads_per_tile < head_count_;
    }
    RUNNEL_DEVICE float* locate_output(int slot) const {
        return a_.out + size_t{1} * get_row(slot) * a_.queries.stride + get_head(slot) * a_.cache.head_size;
    }

    /// Returns the end of the position range that `slot` attends to.
    RUNNEL_DEVICE int count_visible(int slot) const {
        return min(first_visible_count_ + slot / a_.heads_per_tile, attended_length_);
    }
    RUNNEL_DEVICE int get_first_page() const { return max(count_visible(0) - a_.window, 0) / tokens_per_page; }
    RUNNEL_DEVICE int count_pages() const {
        return ceil_div<int>(min(first_visible_count_ + rows_.row_count - 1, attended_length_), tokens_per_page);
    }
    RUNNEL_DEVICE std::byte* get_page(int index) const { return pages_[index]; }

private:
    const AttendArgs& a_;
    RowTile rows_;
    std::byte* const* pages_;
    int attended_length_;
    int first_visible_count_;  ///< positions visible to the first row, before the attended_length_ limit
    int kv_head_;
    int first_head_;
    int head_count_;
};

}  // namespace runnel::cuda
