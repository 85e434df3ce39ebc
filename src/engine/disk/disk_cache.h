#pragma once

#include "engine/disk/page_reader.h"
#include "engine/disk/page_writer.h"
#include "engine/prefix_cache.h"

namespace runnel {

/// Saves the full KV cache pages of running sequences to a directory, and restores a starting sequence's pages from it.
/// Only the engine thread calls it; a reader thread and a writer thread do the I/O.
///
/// A page's hash covers the previous page's hash and its own cache keys. The chain starts with the model digest.
class DiskCache {
public:
    class SequenceState {
    public:
        /// Returns true while pages may still arrive from disk; the sequence should not be computed until then.
        bool is_reading() const { return is_reading_; }

    private:
        friend DiskCache;
        std::vector<PageId> page_ids_;
        std::optional<std::filesystem::file_time_type> open_time_;
        std::shared_ptr<PageReader::Lookup> lookup_;
        bool is_reading_ = false;
        Clock::time_point deadline_;  ///< when to stop waiting for the next page
        int saved_pages_ = 0;         ///< leading pages that are stored or queued
    };

    struct Settings {
        std::filesystem::path directory;
        int64_t max_bytes;
        Sha256 model_digest;  ///< see compute_model_digest
        int64_t page_bytes;
    };

    /// `memory` holds the sequences' pages; `budget` is the host memory budget. `log` is called from another thread.
    DiskCache(const Settings& settings, Memory& memory, MemoryBudget& budget, LogSink log);

    /// Starts reading the pages of `keys` that cover positions [cached_count, reusable_count).
    SequenceState open_sequence(CacheKeys keys, int cached_count, int reusable_count);
    /// Uploads the pages that have arrived, which start at position `cached_count`, and returns the position after
    /// them. Stops reading if recomputing would be faster.
    int restore_pages(SequenceState& state, int cached_count, std::byte* const* page_table);
    /// Queues the unsaved full pages of `keys` for writing, until the write queue is full.
    void save_pages(SequenceState& state, CacheKeys keys, std::byte* const* page_table);
    void close_sequence(const SequenceState& state) noexcept;
    /// Blocks until a read completes, for at most 5 ms. Call only if no sequence can be computed.
    void wait_for_pages() { reader_.wait_for_results(); }

private:
    void compute_page_ids(SequenceState& state, CacheKeys keys, int page_count) const;

    Sha256 model_digest_;
    Memory& memory_;
    DiskPageStore store_;
    PageWriter writer_;
    PageReader reader_;
};

}  // namespace runnel
