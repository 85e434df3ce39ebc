#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <format>
#include <functional>
#include <random>
#include <span>

namespace runnel::os {

/// An open file with thread-safe positional reads and writes. Failures throw Error with the file's path.
class File {
public:
    enum class Mode {
        Read,   ///< opens an existing regular file
        Write,  ///< creates the file if missing; never truncates
        /// Opens a regular file for reading and writing without following symlinks; creates it with owner-only access.
        Private,
        /// Write-only; appears at its path after commit(). Until then the file is unnamed if the file system allows, so
        /// a killed process leaves nothing behind; otherwise it has a hidden name that the destructor removes.
        Temporary,
    };

    File(std::filesystem::path path, Mode mode);
    ~File();
    File(const File&) = delete;
    File& operator=(const File&) = delete;

    const std::filesystem::path& get_path() const { return path_; }
    uint64_t size() const { return size_; }  ///< in bytes, at the time of opening for reading
    void read(uint64_t offset, std::span<std::byte> out) const;
    void write(uint64_t offset, std::span<const std::byte> bytes) const;
    /// Sets the size to `size` bytes, zero-filled, and preallocates disk space. Returns false if the disk is full.
    bool allocate(uint64_t size) const;
    /// Blocks until the written data is on disk (fsync).
    void flush() const;
    /// Takes an exclusive inter-process lock until the file is closed. No-op if the file system has no locks.
    void lock(const std::function<void()>& on_wait) const;
    /// Returns false instead of blocking if another process holds the lock.
    bool try_lock() const;
    /// Releases the lock. Closing the file does not release it if the process has forked since lock().
    void unlock() const noexcept;
    /// Moves a Temporary file to its path, replacing any existing file. No writes may follow.
    void commit();

private:
    static std::filesystem::path make_temporary_path(const std::filesystem::path& path) {
        return path.parent_path() / std::format(".runnel-{:08x}.tmp", std::random_device()());
    }

    void check_write(bool succeeded) const;

    std::filesystem::path path_;
    std::filesystem::path temporary_path_;  ///< empty unless a Temporary file currently has a hidden name
    intptr_t handle_ = -1;
    uint64_t size_ = 0;
};

bool is_readable(const std::filesystem::path& path);
/// Creates `path` and any missing parents with owner-only access. Throws Error on failure.
void create_private_directory(const std::filesystem::path& path);

}  // namespace runnel::os
