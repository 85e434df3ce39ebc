#include "ops/cuda/attention_metadata.h"

#include <algorithm>
#include <tuple>

namespace runnel::cuda {
namespace {

std::span<std::byte* const> get_page_table(const SequenceSlice& slice) {
    const int position_count = std::max(slice.position + slice.row_count, slice.attended_token_count);
    return {slice.page_table, slice.page_table != nullptr ? ceil_div<size_t>(position_count, tokens_per_page) : 0};
}

auto make_key(const SequenceSlice& slice) {
    return std::tuple(slice.row_count, slice.position, slice.cached_token_count, slice.attended_token_count,
                      slice.conv_state, get_page_table(slice).size());
}

}  // namespace

/// Compares the contents of the page tables too, because a slice's page table may have been modified in place.
bool AttentionMetadata::is_staged(std::span<const SequenceSlice> slices) const {
    if (epoch_ != stream_.get_table_epoch() || !std::ranges::equal(slices, slices_, {}, make_key, make_key))
        return false;
    std::span<std::byte* const> staged_pages = pages_;
    for (const SequenceSlice& slice : slices) {
        const auto pages = get_page_table(slice);
        if (!std::ranges::equal(pages, staged_pages.first(pages.size()))) return false;
        staged_pages = staged_pages.subspan(pages.size());
    }
    return true;
}

const RowMetadata* AttentionMetadata::stage_rows(std::span<const SequenceSlice> slices) {
    if (is_staged(slices)) return staged_;
    epoch_ = -1;  // keeps the table invalid if staging throws
    slices_.assign(slices.begin(), slices.end());
    pages_.clear();
    for (const SequenceSlice& slice : slices) std::ranges::copy(get_page_table(slice), std::back_inserter(pages_));
    std::byte* const* table = stream_.stage_table<std::byte*>(pages_);
    rows_.clear();
    for (const SequenceSlice& slice : slices) {
        const int end = slice.position + slice.row_count;
        for (int position = slice.position; position < end; ++position)
            rows_.push_back({table, slice.conv_state, position, slice.position, end, slice.cached_token_count,
                             slice.attended_token_count > 0 ? slice.attended_token_count : end});
        table += get_page_table(slice).size();
    }
    staged_ = stream_.stage_table<RowMetadata>(rows_);
    epoch_ = stream_.get_table_epoch();
    return staged_;
}

}  // namespace runnel::cuda
