#include "engine/disk/disk_page_store.h"

#include <algorithm>
#include <format>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/file.h"
#include "base/format.h"
#include "base/os/os.h"
#include "engine/clock.h"

namespace runnel {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view entry_suffix = ".runnel-kv";
constexpr std::string_view usage_file_name = "runnel-kv.ledger";
constexpr std::string_view temporary_file_name = "runnel-kv.tmp";

/// An entry file contains this header followed by the page bytes.
struct EntryHeader {
    std::array<char, 12> magic{"runnel-page"};
    uint32_t version = 1;
    Sha256 hash{};
    Checksum checksum{};  ///< covers the page bytes

    bool operator==(const EntryHeader&) const = default;
};

template <typename Record>
Record read_record(const os::File& file) {
    Record record;
    file.read(0, std::as_writable_bytes(std::span(&record, 1)));
    return record;
}

template <typename Record>
void write_record(const os::File& file, const Record& record) {
    static_assert(std::has_unique_object_representations_v<Record>);
    file.write(0, std::as_bytes(std::span(&record, 1)));
}

int64_t round_up_to_blocks(uint64_t bytes) {
    return static_cast<int64_t>(round_up<uint64_t>(bytes, 4096));
}

bool is_entry_name(std::string_view name) {
    constexpr size_t digit_count = 2 * sizeof(Sha256);
    return name.find_first_not_of("0123456789abcdef") == digit_count && name.substr(digit_count) == entry_suffix;
}

/// Removes `path`. A non-empty directory is renamed instead, because its contents do not belong to the cache.
void clear_path(const fs::path& path) {
    std::error_code error;
    fs::remove(path, error);
    if (error != std::errc::directory_not_empty) return;
    fs::rename(path,
               std::format("{}.{:x}", path.string(), fs::file_time_type::clock::now().time_since_epoch().count()));
}

/// The file that records the entries' total size. An instance holds the lock that excludes all other writers.
class UsageFile {
public:
    explicit UsageFile(const fs::path& directory) : file_(prepare_path(directory), os::File::Mode::Private) {
        constexpr std::chrono::seconds lock_timeout{2};
        const auto deadline = Clock::now() + lock_timeout;
        while (!file_.try_lock()) {
            if (Clock::now() > deadline)
                throw_error("timed out waiting for another process to unlock {}", usage_file_name);
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
    }
    ~UsageFile() { file_.unlock(); }

    /// Returns nullopt if the file is new or corrupt.
    std::optional<int64_t> read_total_bytes() const {
        if (fs::file_size(file_.get_path()) < sizeof(Record)) return std::nullopt;
        const auto record = read_record<Record>(file_);
        const bool is_valid = record.version == Record().version && record.complement == ~record.bytes;
        return is_valid ? std::optional(record.bytes) : std::nullopt;
    }

    void write_total_bytes(int64_t bytes) const { write_record(file_, Record{.bytes = bytes, .complement = ~bytes}); }

private:
    struct Record {
        int64_t version = 1;
        int64_t bytes = 0;
        int64_t complement = 0;
    };

    static fs::path prepare_path(const fs::path& directory) {
        os::create_private_directory(directory);
        const fs::path path = directory / usage_file_name;
        if (const fs::file_status status = fs::symlink_status(path); exists(status) && !is_regular_file(status))
            clear_path(path);
        return path;
    }

    os::File file_;
};

/// Writes an entry atomically; requires the UsageFile lock. There is no fsync: a power failure only causes a miss.
void write_entry(const fs::path& path, const PageId& id, std::span<const std::byte> page) {
    const fs::path temporary_path = path.parent_path() / temporary_file_name;
    clear_path(temporary_path);
    try {
        {
            const os::File file(temporary_path, os::File::Mode::Private);
            write_record(file, EntryHeader{.hash = id.hash, .checksum = compute_checksum(page)});
            file.write(sizeof(EntryHeader), page);
        }
        fs::last_write_time(temporary_path, id.last_use_time);
        clear_path(path);
        fs::rename(temporary_path, path);
    } catch (const std::exception&) {
        clear_path(temporary_path);
        throw;
    }
}

}  // namespace

DiskPageStore::DiskPageStore(fs::path path, int64_t max_bytes, LogSink log)
    : path_(std::move(path)), max_bytes_(max_bytes), log_(std::move(log)) {
    try {
        path_ = fs::absolute(path_);  // a program that embeds the library may change its working directory
        const UsageFile usage_file(path_);
        clear_path(path_ / temporary_file_name);
        usage_file.write_total_bytes(evict(max_bytes_, Time::max()));
    } catch (const std::exception& error) {
        warn_once(error);
    }
}

bool DiskPageStore::touch_page(const PageId& id) const noexcept try {
    const fs::path path = get_entry_path(id.hash);
    if (!is_regular_file(fs::symlink_status(path))) return false;
    std::error_code ignored_error;
    if (fs::last_write_time(path) < id.last_use_time) fs::last_write_time(path, id.last_use_time, ignored_error);
    return true;
} catch (const std::exception&) {
    return false;
}

bool DiskPageStore::read_page(const PageId& id, std::span<std::byte> page) const noexcept try {
    if (!touch_page(id)) return false;
    const InputFile file(get_entry_path(id.hash));
    if (file.size() != sizeof(EntryHeader) + page.size()) return false;
    file.read(sizeof(EntryHeader), page);
    return read_record<EntryHeader>(file) == EntryHeader{.hash = id.hash, .checksum = compute_checksum(page)};
} catch (const std::exception&) {
    return false;
}

void DiskPageStore::write_page(const PageId& id, std::span<const std::byte> page) noexcept try {
    if (id.last_use_time <= rejected_time_ && rejected_time_ <= Time::clock::now()) return;
    const int64_t bytes = round_up_to_blocks(sizeof(EntryHeader) + page.size());
    const int64_t max_other_bytes = max_bytes_ - bytes;
    if (max_other_bytes < 0) throw_error("one page needs {}, which exceeds --cache-dir-size", format_bytes(bytes));
    const UsageFile usage_file(path_);
    std::optional<int64_t> total_bytes = usage_file.read_total_bytes();
    if (!total_bytes || *total_bytes > max_other_bytes) total_bytes = evict(max_other_bytes, id.last_use_time);
    if (*total_bytes > max_other_bytes) {
        rejected_time_ = id.last_use_time;
        return;
    }
    usage_file.write_total_bytes(*total_bytes + bytes);  // first, so that a crash can only overestimate the total
    write_entry(get_entry_path(id.hash), id, page);
} catch (const std::exception& error) {
    warn_once(error);
}

fs::path DiskPageStore::get_entry_path(const Sha256& hash) const {
    return path_ / std::format("{}{}", to_hex(hash), entry_suffix);
}

int64_t DiskPageStore::evict(int64_t target_bytes, Time cutoff) const {
    struct Entry {
        Time last_use_time;
        int64_t bytes;
        std::string name;
    };
    std::vector<Entry> entries;
    int64_t total_bytes = 0;
    const Time max_valid_time = Time::clock::now() + std::chrono::minutes(1);
    for (const fs::directory_entry& file : fs::directory_iterator(path_)) {
        std::string name = file.path().filename().string();
        if (!is_entry_name(name) || file.is_symlink()) continue;
        std::error_code error;
        const int64_t bytes = round_up_to_blocks(file.file_size(error));
        if (error) continue;
        const Time last_use_time = file.last_write_time(error);
        // A future timestamp means that the clock was set back; such an entry would otherwise never be evicted.
        entries.push_back({last_use_time > max_valid_time ? Time::min() : last_use_time, bytes, std::move(name)});
        total_bytes += bytes;
    }
    if (total_bytes <= target_bytes) return total_bytes;

    const int64_t low_watermark = target_bytes - target_bytes / 10;  // so that many writes pass before the next listing
    std::ranges::sort(entries, {}, &Entry::last_use_time);
    for (const Entry& entry : entries) {
        if (total_bytes <= low_watermark || entry.last_use_time >= cutoff) break;
        fs::remove(path_ / entry.name);
        total_bytes -= entry.bytes;
    }
    return total_bytes;
}

void DiskPageStore::warn_once(const std::exception& error) noexcept try {
    if (std::exchange(has_warned_, true)) return;
    log_(std::format("warning: pages are not being saved in {}: {}", path_.string(), error.what()));
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): logging itself failed
}

}  // namespace runnel
