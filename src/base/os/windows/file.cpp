#include "base/os/file.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/os/windows/api.h"

// Must be included after windows.h.
#include <sddl.h>

namespace runnel::os {
namespace {

namespace fs = std::filesystem;

constexpr size_t max_bytes_per_call = 64 << 20;
/// Windows locks block other processes from reading the locked range, so the lock covers a byte beyond any file's end.
constexpr uint64_t lock_offset = uint64_t{1} << 62;

HANDLE to_handle(intptr_t number) {
    return reinterpret_cast<HANDLE>(number);  // NOLINT(performance-no-int-to-ptr)
}

OVERLAPPED make_overlapped(uint64_t offset) {
    OVERLAPPED position{};
    position.Offset = static_cast<DWORD>(offset);
    position.OffsetHigh = static_cast<DWORD>(offset >> 32);
    return position;
}

/// Returns security attributes that grant access to the owner only and are inherited by a directory's entries.
SECURITY_ATTRIBUTES* get_owner_only_security() {
    static SECURITY_ATTRIBUTES attributes = [] {
        SECURITY_ATTRIBUTES result{.nLength = sizeof result};
        if (!ConvertStringSecurityDescriptorToSecurityDescriptorW(L"D:P(A;OICI;FA;;;OW)", SDDL_REVISION_1,
                                                                  &result.lpSecurityDescriptor, nullptr))
            throw_error("cannot create an owner-only security descriptor: {}", format_last_error());
        return result;
    }();
    return &attributes;
}

/// Opens `path` so that other processes may write, rename or delete it, as on POSIX. Returns -1 on failure.
intptr_t open_shared(const fs::path& path, DWORD access, DWORD creation, DWORD flags = FILE_ATTRIBUTE_NORMAL,
                     SECURITY_ATTRIBUTES* security = nullptr) {
    constexpr DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    return reinterpret_cast<intptr_t>(CreateFileW(path.c_str(), access, sharing, security, creation, flags, nullptr));
}

/// Sets whether the system deletes `file` when its handle is closed, including at process exit.
bool set_delete_on_close(intptr_t file, bool should_delete) {
    FILE_DISPOSITION_INFO disposition{should_delete};
    return SetFileInformationByHandle(to_handle(file), FileDispositionInfo, &disposition, sizeof disposition);
}

bool acquire_lock(intptr_t file, DWORD flags) {
    OVERLAPPED position = make_overlapped(lock_offset);
    return LockFileEx(to_handle(file), LOCKFILE_EXCLUSIVE_LOCK | flags, 0, 1, 0, &position);
}

}  // namespace

File::File(fs::path path, Mode mode) : path_(std::move(path)) {
    if (mode == Mode::Read || mode == Mode::Private) {
        // FILE_FLAG_BACKUP_SEMANTICS lets a directory open, so that the error is "not a regular file".
        handle_ = mode == Mode::Read ? open_shared(path_, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS)
                                     : open_shared(path_, GENERIC_READ | GENERIC_WRITE, OPEN_ALWAYS,
                                                   FILE_FLAG_OPEN_REPARSE_POINT, get_owner_only_security());
        if (handle_ == -1) throw_error("cannot open {}: {}", path_.string(), format_last_error());
        BY_HANDLE_FILE_INFORMATION info{};
        if (GetFileType(to_handle(handle_)) != FILE_TYPE_DISK ||
            !GetFileInformationByHandle(to_handle(handle_), &info) ||
            (info.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
            CloseHandle(to_handle(handle_));
            throw_error("cannot read {}: it is not a regular file", path_.string());
        }
        size_ = uint64_t{info.nFileSizeHigh} << 32 | info.nFileSizeLow;
    } else if (mode == Mode::Write) {
        handle_ = open_shared(path_, GENERIC_WRITE, OPEN_ALWAYS);
    } else {
        temporary_path_ = make_temporary_path(path_);
        handle_ = open_shared(temporary_path_, GENERIC_WRITE | DELETE, CREATE_NEW);
        if (handle_ != -1) set_delete_on_close(handle_, true);
    }
    check_write(handle_ != -1);
}

File::~File() {
    if (handle_ != -1) CloseHandle(to_handle(handle_));
    if (!temporary_path_.empty()) DeleteFileW(temporary_path_.c_str());
}

void File::read(uint64_t offset, std::span<std::byte> out) const {
    for (DWORD byte_count = 0; !out.empty(); offset += byte_count, out = out.subspan(byte_count)) {
        OVERLAPPED position = make_overlapped(offset);
        if (!ReadFile(to_handle(handle_), out.data(), std::min(out.size(), max_bytes_per_call), &byte_count,
                      &position) &&
            GetLastError() != ERROR_HANDLE_EOF)
            throw_error("cannot read {}: {}", path_.string(), format_last_error());
        if (byte_count == 0) throw_error("{} is truncated: it has no byte {}", path_.string(), offset);
    }
}

void File::write(uint64_t offset, std::span<const std::byte> bytes) const {
    for (DWORD byte_count = 0; !bytes.empty(); offset += byte_count, bytes = bytes.subspan(byte_count)) {
        OVERLAPPED position = make_overlapped(offset);
        check_write(WriteFile(to_handle(handle_), bytes.data(), std::min(bytes.size(), max_bytes_per_call), &byte_count,
                              &position));
    }
}

bool File::allocate(uint64_t size) const {
    FILE_END_OF_FILE_INFO end{};
    end.EndOfFile.QuadPart = static_cast<LONGLONG>(size);
    if (SetFileInformationByHandle(to_handle(handle_), FileEndOfFileInfo, &end, sizeof end)) return true;
    check_write(GetLastError() == ERROR_DISK_FULL);
    return false;
}

void File::flush() const {
    check_write(FlushFileBuffers(to_handle(handle_)));
}

void File::lock(const std::function<void()>& on_wait) const {
    if (try_lock()) return;
    on_wait();
    check_write(acquire_lock(handle_, 0));
}

bool File::try_lock() const {
    return acquire_lock(handle_, LOCKFILE_FAIL_IMMEDIATELY) || GetLastError() != ERROR_LOCK_VIOLATION;
}

void File::unlock() const noexcept {
    OVERLAPPED position = make_overlapped(lock_offset);
    UnlockFileEx(to_handle(handle_), 0, 1, 0, &position);
}

/// Tries both calls: ReplaceFile requires an existing target, and MoveFileEx cannot replace an open one.
void File::commit() {
    check_write(set_delete_on_close(handle_, false));
    CloseHandle(to_handle(std::exchange(handle_, -1)));
    check_write(MoveFileExW(temporary_path_.c_str(), path_.c_str(), MOVEFILE_REPLACE_EXISTING) ||
                ReplaceFileW(path_.c_str(), temporary_path_.c_str(), nullptr, REPLACEFILE_IGNORE_MERGE_ERRORS, nullptr,
                             nullptr));
    temporary_path_.clear();
}

void File::check_write(bool succeeded) const {
    if (succeeded) return;
    const std::string reason = format_last_error();
    throw_error("cannot write {}: {}", path_.string(), reason);
}

bool is_readable(const fs::path& path) {
    const intptr_t file = open_shared(path, GENERIC_READ, OPEN_EXISTING);
    return file != -1 && CloseHandle(to_handle(file));
}

void create_private_directory(const fs::path& path) {
    std::error_code ignored_error;
    if (fs::is_directory(path, ignored_error)) return;
    if (path.has_relative_path() && path.has_parent_path()) create_private_directory(path.parent_path());
    if (CreateDirectoryW(path.c_str(), get_owner_only_security())) return;
    const std::string reason = format_last_error();
    if (!fs::is_directory(path, ignored_error))
        throw_error("cannot create the directory {}: {}", path.string(), reason);
}

}  // namespace runnel::os
