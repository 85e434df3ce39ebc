#include "engine/drafting/draft_context.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace runnel {

void DraftContext::append_token(TokenId token) {
    tokens_.push_back(token < model_.vocab_size ? token : 0);
    window_.push_back(tokens_.back());
}

void DraftContext::sync_tokens(std::span<const TokenId> tokens) {
    size_t kept_count = synced_count_;
    while (kept_count < std::min(tokens_.size(), tokens.size()) && tokens_[kept_count] == tokens[kept_count])
        ++kept_count;
    window_.resize(window_.size() - (tokens_.size() - kept_count));
    tokens_.resize(kept_count);
    computed_count_ = std::min(computed_count_, get_window_size());
    for (const TokenId token : tokens.subspan(kept_count)) append_token(token);
    synced_count_ = tokens.size();
    computed_count_ = std::min(computed_count_, get_window_size() - 1);  // the last token's logits are always needed
}

void DraftContext::reset_window(int max_size, std::span<const MultimodalInput> images) {
    constexpr int sink_tokens = 4;
    release_cache();
    window_.clear();
    int next = 0;
    for (const MultimodalInput& image : images) {
        window_.insert(window_.end(), tokens_.begin() + next, tokens_.begin() + image.position);
        next = image.get_end();
    }
    window_.insert(window_.end(), tokens_.begin() + next, tokens_.end());
    if (get_window_size() <= max_size) return;
    const auto gap_start = window_.begin() + std::min(sink_tokens, max_size / 2);
    window_.erase(gap_start, gap_start + (get_window_size() - max_size));
}

void DraftContext::release_cache() noexcept {
    computed_count_ = 0;
    conv_state_ = {};
    pages_.clear();
    page_table_.clear();
}

DraftContext::ReservedBuffer DraftContext::allocate_buffer(int64_t bytes) {
    return {MemoryReservation(budget_, bytes), Buffer::make_zeroed(memory_, bytes)};
}

/// Requests have priority, so this fails unless as much memory as the context would hold remains available.
bool DraftContext::allocate_pages(int page_count) {
    if (page_count <= std::ssize(pages_)) return true;
    const auto page_bytes = static_cast<int64_t>(model_.cache.kv.get_page_bytes());
    const int64_t conv_state_bytes = pages_.empty() ? model_.cache.conv.get_state_bytes() : 0;
    const int64_t required = (2 * page_count - std::ssize(pages_)) * page_bytes + 2 * conv_state_bytes;
    if (budget_.get_available_bytes(required) < required) return false;
    if (pages_.empty()) conv_state_ = allocate_buffer(conv_state_bytes);
    while (std::ssize(pages_) < page_count) pages_.push_back(allocate_buffer(page_bytes));
    return true;
}

bool DraftContext::reserve_cache(int draft_length) {
    if (!allocate_pages(ceil_div(get_window_size() + draft_length, tokens_per_page))) return false;
    while (page_table_.size() < pages_.size()) page_table_.push_back(pages_[page_table_.size()].buffer.data());
    return true;
}

bool DraftContext::share_target_cache(std::byte* const* pages, const float* conv_state) {
    static_assert(max_rollback_tokens <= tokens_per_page, "a draft must extend into at most one more page");
    if (!allocate_pages(2)) return false;
    computed_count_ = get_window_size() - 1;
    const int full_pages = computed_count_ / tokens_per_page;
    page_table_.assign(pages, pages + full_pages);
    for (const ReservedBuffer& page : pages_) page_table_.push_back(page.buffer.data());
    memory_.copy(page_table_[full_pages], pages[full_pages], pages_[0].buffer.size());
    memory_.copy(conv_state_.buffer.data(), conv_state, conv_state_.buffer.size());
    return true;
}

void DraftContext::add_slice(int token_count, ForwardBatch& batch) {
    const int position = computed_count_;
    computed_count_ += token_count;
    batch.add_slice(std::span(window_).subspan(position, token_count),
                    {.position = position,
                     .page_table = page_table_.data(),
                     .conv_state = conv_state_.buffer.data<float>(),
                     .output_count = count_uncomputed_tokens() == 0 ? 1 : 0});
}

}  // namespace runnel
