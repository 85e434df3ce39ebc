#include "base/os/file.h"

#include <cerrno>
#include <cstring>
#include <format>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace runnel::os {

namespace fs = std::filesystem;

File::File(fs::path path, Mode mode) : path_(std::move(path)) {
    if (mode == Mode::Read || mode == Mode::Private) {
        const int access_flags = mode == Mode::Read ? O_RDONLY : O_CREAT | O_RDWR | O_NOFOLLOW;
        handle_ = open(path_.c_str(), access_flags | O_CLOEXEC | O_NONBLOCK, 0600);
        if (handle_ < 0) throw_error("cannot open {}: {}", path_.string(), std::strerror(errno));
        struct stat status{};
        if (fstat(handle_, &status) != 0 || !S_ISREG(status.st_mode)) {
            close(handle_);
            throw_error("cannot read {}: it is not a regular file", path_.string());
        }
        size_ = status.st_size;
    } else if (mode == Mode::Write) {
        handle_ = open(path_.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0666);
    } else {
#if defined(__linux__)
        const fs::path directory = path_.parent_path() / ".";
        if (access("/proc/self/fd", F_OK) == 0)
            handle_ = open(directory.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
        if (handle_ >= 0) return;
#endif
        temporary_path_ = make_temporary_path(path_);
        handle_ = open(temporary_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    }
    check_write(handle_ >= 0);
}

File::~File() {
    close(handle_);
    if (!temporary_path_.empty()) unlink(temporary_path_.c_str());
}

void File::read(uint64_t offset, std::span<std::byte> out) const {
    while (!out.empty()) {
        const ssize_t byte_count = pread(handle_, out.data(), out.size(), static_cast<off_t>(offset));
        if (byte_count < 0 && errno == EINTR) continue;
        if (byte_count < 0) throw_error("cannot read {}: {}", path_.string(), std::strerror(errno));
        if (byte_count == 0) throw_error("{} is truncated: it has no byte {}", path_.string(), offset);
        offset += byte_count;
        out = out.subspan(byte_count);
    }
}

void File::write(uint64_t offset, std::span<const std::byte> bytes) const {
    for (size_t i = 0; i < bytes.size();) {
        const ssize_t byte_count = pwrite(handle_, &bytes[i], bytes.size() - i, static_cast<off_t>(offset + i));
        if (byte_count < 0 && errno == EINTR) continue;
        if (byte_count == 0) errno = ENOSPC;
        check_write(byte_count > 0);
        i += byte_count;
    }
#if defined(__linux__)
    // Starts writeback at least one window behind this offset, where no thread still writes, to shorten flush().
    constexpr uint64_t window_bytes = 16 << 20;
    const uint64_t end_window = (offset + bytes.size()) / window_bytes;
    if (end_window > offset / window_bytes && end_window >= 2)
        sync_file_range(handle_, 0, static_cast<off_t>((end_window - 1) * window_bytes), SYNC_FILE_RANGE_WRITE);
#endif
}

bool File::allocate(uint64_t size) const {
#if defined(__linux__)
    if (fallocate(handle_, 0, 0, static_cast<off_t>(size)) != 0 && errno == ENOSPC) return false;
#endif
    check_write(ftruncate(handle_, static_cast<off_t>(size)) == 0);
    return true;
}

void File::flush() const {
    check_write(fsync(handle_) == 0 || errno == EINVAL);
}

void File::lock(const std::function<void()>& on_wait) const {
    if (try_lock()) return;
    on_wait();
    while (flock(handle_, LOCK_EX) != 0) check_write(errno == EINTR);
}

bool File::try_lock() const {
    return flock(handle_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void File::unlock() const noexcept {
    flock(handle_, LOCK_UN);
}

void File::commit() {
    if (temporary_path_.empty()) {  // linkat cannot replace an existing file, but rename can
        const fs::path link_path = make_temporary_path(path_);
        const std::string descriptor_path = std::format("/proc/self/fd/{}", handle_);
        check_write(linkat(AT_FDCWD, descriptor_path.c_str(), AT_FDCWD, link_path.c_str(), AT_SYMLINK_FOLLOW) == 0);
        temporary_path_ = link_path;
    }
    check_write(std::rename(temporary_path_.c_str(), path_.c_str()) == 0);
    temporary_path_.clear();
}

void File::check_write(bool succeeded) const {
    if (!succeeded) throw_error("cannot write {}: {}", path_.string(), std::strerror(errno));
}

bool is_readable(const fs::path& path) {
    return access(path.c_str(), R_OK) == 0;
}

void create_private_directory(const fs::path& path) {
    std::error_code ignored_error;
    if (fs::is_directory(path, ignored_error)) return;
    if (path.has_relative_path() && path.has_parent_path()) create_private_directory(path.parent_path());
    if (mkdir(path.c_str(), 0700) == 0) return;
    const int error_number = errno;
    if (!fs::is_directory(path, ignored_error))
        throw_error("cannot create the directory {}: {}", path.string(), std::strerror(error_number));
}

}  // namespace runnel::os
