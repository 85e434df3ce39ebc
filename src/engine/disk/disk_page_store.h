#pragma once

#include <exception>
#include <filesystem>
#include <span>

#include "base/log.h"
#include "image/image.h"

namespace runnel {

struct PageId {
    Sha256 hash;
    std::filesystem::file_time_type last_use_time;  ///< eviction is in LRU order
};

/// Stores KV cache pages as files in a directory that other models and processes may share. No method throws: an I/O
/// error causes a miss or a skipped write, and the first write error is logged.
///
/// Writers lock the usage file, which records an upper bound on the entries' total size. The directory is therefore
/// listed only when it is full, and all writers can use one temporary file name.
class DiskPageStore {
public:
    /// Creates the directory if necessary, and evicts entries until it is within `max_bytes`.
    DiskPageStore(std::filesystem::path path, int64_t max_bytes, LogSink log);

    // Thread-safe. Both update the last use time and return true if the entry exists; read_page also validates it.
    bool touch_page(const PageId& id) const noexcept;
    bool read_page(const PageId& id, std::span<std::byte> page) const noexcept;

    /// Creates or replaces the entry, unless that would require evicting more recently used pages. Single writer only.
    void write_page(const PageId& id, std::span<const std::byte> page) noexcept;

private:
    using Time = std::filesystem::file_time_type;

    std::filesystem::path get_entry_path(const Sha256& hash) const;
    /// If the entries exceed `target_bytes`, removes entries last used before `cutoff`. Returns the remaining bytes.
    int64_t evict(int64_t target_bytes, Time cutoff) const;
    void warn_once(const std::exception& error) noexcept;

    std::filesystem::path path_;
    int64_t max_bytes_;
    LogSink log_;
    bool has_warned_ = false;
    Time rejected_time_ = Time::min();  ///< a page with this last use time did not fit, so older ones are skipped
};

}  // namespace runnel
