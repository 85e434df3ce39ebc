#include "hub/cache.h"

#include <algorithm>
#include <format>
#include <fstream>
#include <random>
#include <ranges>
#include <tuple>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace runnel::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view directory_prefix = "models--";

/// Calls `create` with a temporary path and renames the result, so that `path` is never partially written.
template <typename Create>
void replace_atomically(const fs::path& path, Create create) {
    fs::create_directories(path.parent_path());
    const fs::path temporary = path.parent_path() / std::format(".{:08x}.tmp", std::random_device()());
    try {
        create(temporary);
        fs::rename(temporary, path);
    } catch (...) {
        std::error_code ignored_error;
        fs::remove(temporary, ignored_error);
        throw;
    }
}

}  // namespace

int64_t get_file_size(const fs::path& path) {
    std::error_code error;
    const uintmax_t size = fs::file_size(path, error);
    return error ? -1 : static_cast<int64_t>(size);
}

Cache::Cache(const fs::path& root, const std::string& repository) {
    std::string name = std::string(directory_prefix) + repository;
    name.replace(name.find('/'), 1, "--");
    directory_ = root / name;
    lock_directory_ = root / ".locks" / name;
}

std::vector<std::string> Cache::list_repositories(const fs::path& root) {
    std::vector<std::string> names;
    std::error_code ignored_error;
    for (const fs::directory_entry& entry : fs::directory_iterator(root, ignored_error)) {
        std::string name = entry.path().filename().string();
        const size_t separator = name.find("--", directory_prefix.size());
        if (name.starts_with(directory_prefix) && separator != std::string::npos)
            names.push_back(name.replace(separator, 2, "/").substr(directory_prefix.size()));
    }
    return names;
}

std::string Cache::read_main_commit() const {
    const fs::path reference = directory_ / "refs" / "main";
    return get_file_size(reference) > 0 ? std::string(trim(read_file(reference, 1024))) : "";
}

std::vector<std::string> Cache::list_commits() const {
    const std::string main_commit = read_main_commit();
    std::vector<std::tuple<bool, fs::file_time_type, std::string>> snapshots;
    std::error_code ignored_error;
    for (const fs::directory_entry& entry : fs::directory_iterator(directory_ / "snapshots", ignored_error)) {
        const std::string commit = entry.path().filename().string();
        if (entry.is_directory()) snapshots.emplace_back(commit == main_commit, entry.last_write_time(), commit);
    }
    std::sort(snapshots.rbegin(), snapshots.rend());
    return snapshots | std::views::elements<2> | std::ranges::to<std::vector>();
}

std::vector<std::string> Cache::list_paths(const std::string& commit) const {
    const fs::path snapshot = get_snapshot_path(commit);
    std::vector<std::string> paths;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(snapshot)) {
        if (get_file_size(entry) >= 0) paths.push_back(entry.path().lexically_relative(snapshot).generic_string());
    }
    return paths;
}

bool Cache::has_file(const std::string& commit, const RemoteFile& file) const {
    return get_file_size(find_content_path(commit, file)) == file.size;
}

fs::path Cache::find_content_path(const std::string& commit, const RemoteFile& file) const {
    const fs::path published = get_snapshot_path(commit) / file.path;
    return get_file_size(published) == file.size ? published : get_blob_path(file);
}

void Cache::prepare_download(const std::vector<RemoteFile>& files) const {
    if (files.empty()) return;
    int64_t required_bytes = 0;
    for (const RemoteFile& file : files) {
        required_bytes += file.size - std::clamp<int64_t>(get_file_size(get_partial_path(file)), 0, file.size);
    }
    fs::create_directories(lock_directory_);
    const auto available_bytes = static_cast<int64_t>(fs::space(lock_directory_).available);
    if (required_bytes > available_bytes) {
        throw_error("not enough disk space: the download needs {} and {} has {} free; set HF_HOME to move the cache",
                    format_bytes(required_bytes), directory_.parent_path().string(), format_bytes(available_bytes));
    }
    fs::create_directories(directory_ / "blobs");
}

void Cache::publish_snapshot(const std::string& commit, const std::vector<RemoteFile>& files) const {
    for (const RemoteFile& file : files) {
        const fs::path link = get_snapshot_path(commit) / file.path;
        if (get_file_size(link) == file.size) continue;
        replace_atomically(link, [&](const fs::path& temporary) {
            std::error_code link_error;
            fs::create_symlink(get_blob_path(file).lexically_relative(link.parent_path()), temporary, link_error);
            if (link_error) fs::create_hard_link(get_blob_path(file), temporary, link_error);
            if (link_error) fs::copy_file(get_blob_path(file), temporary);
        });
    }
    if (read_main_commit() == commit) return;
    replace_atomically(directory_ / "refs" / "main", [&](const fs::path& temporary) {
        if (!(std::ofstream(temporary) << commit << std::flush)) throw_error("cannot write {}", temporary.string());
    });
}

}  // namespace runnel::hub
