#include "engine/disk/disk_cache.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/digest.h"

namespace runnel {

DiskCache::DiskCache(const Settings& settings, Memory& memory, MemoryBudget& budget, LogSink log)
    : model_digest_(settings.model_digest),
      memory_(memory),
      store_(settings.directory, settings.max_bytes, std::move(log)),
      writer_(store_, budget, settings.page_bytes),
      reader_(store_, budget, settings.page_bytes) {}

DiskCache::SequenceState DiskCache::open_sequence(CacheKeys keys, int cached_count, int reusable_count) {
    SequenceState state;
    state.open_time_ = std::filesystem::file_time_type::clock::now();
    state.saved_pages_ = cached_count / tokens_per_page;
    const int usable_pages =
        std::min(ceil_div(reusable_count, tokens_per_page), static_cast<int>(keys.size()) / tokens_per_page);
    const bool should_read = cached_count < std::min(reusable_count, usable_pages * tokens_per_page);
    compute_page_ids(state, keys, should_read ? usable_pages : state.saved_pages_);
    state.lookup_ = reader_.start_lookup(state.page_ids_, state.saved_pages_);
    state.is_reading_ = should_read && state.lookup_;
    state.deadline_ = Clock::now() + PageReader::read_timeout;
    return state;
}

int DiskCache::restore_pages(SequenceState& state, int cached_count, std::byte* const* page_table) {
    constexpr std::chrono::milliseconds page_compute_time{100};  // approximate, on a CPU
    const PageReader::ReadResults results = reader_.take_results(*state.lookup_);
    for (const HostPage& page : results.pages) {
        const int index = cached_count / tokens_per_page;
        memory_.upload(page_table[index], page.get_bytes().data(), page.get_bytes().size());
        cached_count = (index + 1) * tokens_per_page;
        if (state.saved_pages_ == index) ++state.saved_pages_;
        state.deadline_ += page_compute_time;
    }
    state.saved_pages_ = results.first_missing.value_or(state.saved_pages_);
    state.is_reading_ = !results.is_done && Clock::now() < state.deadline_;
    if (!state.is_reading_) reader_.cancel_lookup(*state.lookup_);
    return cached_count;
}

void DiskCache::save_pages(SequenceState& state, CacheKeys keys, std::byte* const* page_table) {
    if (!state.open_time_) return;
    if (state.lookup_) {
        const PageReader::ReadResults results = reader_.take_results(*state.lookup_);
        state.saved_pages_ = results.first_missing.value_or(state.saved_pages_);
        if (results.is_done) state.lookup_.reset();
    }
    const int full_pages = static_cast<int>(keys.size()) / tokens_per_page;
    compute_page_ids(state, keys, full_pages);
    int& next = state.saved_pages_;
    while (next < full_pages && writer_.try_enqueue(state.page_ids_[next], memory_, page_table[next])) ++next;
}

void DiskCache::close_sequence(const SequenceState& state) noexcept {
    if (state.lookup_) reader_.cancel_lookup(*state.lookup_);
}

/// A page is useless without its predecessors, so it gets a slightly older timestamp and is evicted before them.
void DiskCache::compute_page_ids(SequenceState& state, CacheKeys keys, int page_count) const {
    std::vector<PageId>& page_ids = state.page_ids_;
    for (int index = static_cast<int>(page_ids.size()); index < page_count; ++index) {
        const CacheKeys page_keys = keys.subspan(size_t{tokens_per_page} * index, tokens_per_page);
        page_ids.push_back({Hasher().add(index == 0 ? model_digest_ : page_ids.back().hash, page_keys).finish(),
                            *state.open_time_ - std::chrono::microseconds(index)});
    }
}

}  // namespace runnel
