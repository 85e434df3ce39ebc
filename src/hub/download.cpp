#include "hub/download.h"

#include <algorithm>
#include <format>

#include "base/digest.h"
#include "base/file.h"
#include "base/format.h"
#include "hub/http_client.h"

namespace runnel::hub {
namespace {

/// Returns the hex digest of `path` in the format of `expected`: git's blob SHA-1 for 40 digits, else SHA-256.
std::string compute_checksum(const std::string& expected, const std::filesystem::path& path,
                             const std::stop_token& stop) {
    const InputFile file(path);
    const bool is_git_sha1 = expected.size() == 40;
    Hasher hasher(is_git_sha1 ? Hasher::Algorithm::sha1 : Hasher::Algorithm::sha256);
    const std::string header = is_git_sha1 ? std::format("blob {}{}", file.size(), '\0') : "";
    hasher.add_bytes(std::as_bytes(std::span(header)));
    std::vector<std::byte> buffer(1 << 20);
    for (uint64_t offset = 0; offset < file.size(); offset += buffer.size()) {
        check_interrupt(stop);
        buffer.resize(std::min<uint64_t>(buffer.size(), file.size() - offset));
        file.read(offset, buffer);
        hasher.add_bytes(buffer);
    }
    return to_hex(hasher.finish()).substr(0, is_git_sha1 ? 40 : 64);
}

/// Downloads the rest of `file` into `partial_path`. An attempt that makes progress resets the retry limit.
void download_remainder(Remote& remote, const RemoteFile& file, const std::filesystem::path& partial_path,
                        const Settings& settings) {
    const os::File output(partial_path, os::File::Mode::Write);
    const auto receive = [&](int64_t offset, std::string_view bytes) {
        const int64_t end = offset + static_cast<int64_t>(bytes.size());
        if (end > file.size)
            throw_error("the Hub sends more than the {} bytes that it lists for {}", file.size, file.path);
        output.write(offset, std::as_bytes(std::span(bytes)));
        if (settings.progress) settings.progress(file.path, end, file.size);
    };
    Backoff backoff = remote.make_backoff();
    while (get_file_size(partial_path) < file.size) {
        const int64_t resume_offset = get_file_size(partial_path);
        const std::string progress = std::format("{} of {}", format_bytes(resume_offset), format_bytes(file.size));
        settings.log(resume_offset == 0 ? std::format("downloading {} ({})", file.path, format_bytes(file.size))
                                        : std::format("resuming {} at {}", file.path, progress));
        try {
            remote.download(file, resume_offset, receive);
            if (get_file_size(partial_path) < file.size) throw NetworkError("the response ended early");
        } catch (const NetworkError& error) {
            if (get_file_size(partial_path) > resume_offset) {
                backoff = remote.make_backoff();
            } else if (!backoff.wait_before_retry(error)) {
                throw_error("{} stopped at {}: {}; run the command again to resume", file.path, progress, error.what());
            }
        }
    }
    output.flush();
}

}  // namespace

void download_blob(Remote& remote, const RemoteFile& file, const Cache& cache, const Settings& settings) {
    // On a file system without locks, only the checksum detects concurrent writers.
    const os::File lock(cache.get_lock_path(file), os::File::Mode::Write);
    if (!lock.try_lock()) {
        settings.log(std::format("waiting for another download of {}", file.path));
        while (!lock.try_lock()) sleep_unless_interrupted(std::chrono::milliseconds(100), settings.stop);
    }
    if (cache.has_file(remote.get_commit(), file)) return;

    const std::filesystem::path partial_path = cache.get_partial_path(file);
    // A partial file from an earlier run may be corrupt, so a checksum mismatch after resuming restarts once.
    for (bool is_resumed = get_file_size(partial_path) > 0;; is_resumed = false) {
        download_remainder(remote, file, partial_path, settings);
        const std::string actual = compute_checksum(file.hash, partial_path, settings.stop);
        if (actual == file.hash) break;
        std::filesystem::remove(partial_path);
        if (!is_resumed) throw_error("{} is corrupt: its checksum is {}, expected {}", file.path, actual, file.hash);
    }
    std::filesystem::rename(partial_path, cache.get_blob_path(file));
}

}  // namespace runnel::hub
