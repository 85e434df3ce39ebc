#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "hub/remote.h"

namespace runnel::hub {

/// The cache directory of one repository, in the layout of huggingface_hub:
///
///     models--OWNER--NAME/refs/main                 the commit hash
///     models--OWNER--NAME/blobs/HASH                the file content; HASH.incomplete during the download
///     models--OWNER--NAME/snapshots/COMMIT/PATH     a relative symlink to the blob, or else a hard link or copy
///     .locks/models--OWNER--NAME/HASH.lock          locked while the blob is written
class Cache {
public:
    using Path = std::filesystem::path;

    Cache(const Path& root, const std::string& repository);

    /// Returns OWNER/NAME of each repository that has a directory in `root`.
    static std::vector<std::string> list_repositories(const Path& root);

    Path get_snapshot_path(const std::string& commit) const { return directory_ / "snapshots" / commit; }
    Path get_blob_path(const RemoteFile& file) const { return directory_ / "blobs" / file.hash; }
    Path get_partial_path(const RemoteFile& file) const { return get_blob_path(file) += ".incomplete"; }
    Path get_lock_path(const RemoteFile& file) const { return lock_directory_ / (file.hash + ".lock"); }

    /// Returns the commits that have a snapshot: the main branch first, then the others from newest to oldest.
    std::vector<std::string> list_commits() const;

    /// Returns the relative paths of the files in the snapshot of `commit`, omitting broken links.
    std::vector<std::string> list_paths(const std::string& commit) const;

    bool has_file(const std::string& commit, const RemoteFile& file) const;
    /// Returns the snapshot path of `file` if it exists with the expected size, otherwise the blob path.
    Path find_content_path(const std::string& commit, const RemoteFile& file) const;

    /// Creates the lock and blob directories. Throws Error if the remaining bytes of `files` exceed the free space.
    void prepare_download(const std::vector<RemoteFile>& files) const;

    /// Links `files`, whose blobs must be complete, into the snapshot of `commit`, and points refs/main at `commit`.
    /// Skips writes that would change nothing, so a read-only cache works.
    void publish_snapshot(const std::string& commit, const std::vector<RemoteFile>& files) const;

private:
    std::string read_main_commit() const;

    Path directory_;
    Path lock_directory_;
};

/// Returns the size in bytes, or -1 if the file does not exist.
int64_t get_file_size(const std::filesystem::path& path);

}  // namespace runnel::hub
