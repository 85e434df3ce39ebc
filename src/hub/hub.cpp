#include "hub/hub.h"

#include <algorithm>
#include <cctype>
#include <format>
#include <optional>
#include <ranges>
#include <span>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "hub/cache.h"
#include "hub/download.h"
#include "hub/preflight.h"
#include "hub/remote.h"
#include "hub/selection.h"

namespace runnel::hub {
namespace {

using namespace std::chrono_literals;

/// The Hub's rate limit window is five minutes. Startup waits for it only if there is no cached copy.
constexpr Timeouts uncached_timeouts{.total_backoff = 6min, .page_request = 60s};
constexpr Timeouts cached_timeouts{.total_backoff = 5s, .page_request = 10s};

/// Applies the Hub's naming rule, which also makes `name` safe in a URL and as a directory name.
bool is_valid_hub_name(std::string_view name) {
    const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
    return !name.empty() && name.size() <= 96 && std::all_of(name.begin(), name.end(), is_allowed) &&
           !name.contains("..") && !name.contains("--") && name.front() != '.';
}

/// Returns whether `selection` has an mmproj or tokenizer.json, which a snapshot with weights may be missing.
bool has_auxiliary_file(const Selection& selection) {
    return !selection.mmproj.empty() || selection.has_file("tokenizer.json");
}

struct CachedCopy {
    ModelPaths model;
    bool has_auxiliary_file = false;
};

/// Returns the newest cached copy that has its auxiliary file, or else the newest cached copy.
std::optional<CachedCopy> find_in_cache(const ModelSpec& spec, const Cache& cache) {
    std::optional<CachedCopy> newest;
    for (const std::string& commit : cache.list_commits()) {
        const std::filesystem::path snapshot = cache.get_snapshot_path(commit);
        try {
            const Selection selection = select_in_snapshot(spec, snapshot, cache.list_paths(commit));
            CachedCopy cached{resolve_paths(selection, snapshot), has_auxiliary_file(selection)};
            if (cached.has_auxiliary_file) return cached;
            if (!newest) newest = std::move(cached);
        } catch (const std::runtime_error&) {
            continue;  // an older snapshot may have the files
        }
    }
    return newest;
}

/// Downloads the selected files of the main branch into the cache.
class ModelDownloader {
public:
    ModelDownloader(const ModelSpec& spec, const Cache& cache, const Settings& settings, Timeouts timeouts)
        : cache_(cache),
          settings_(settings),
          remote_(spec.repository, settings, timeouts),
          selection_(select_files(spec, remote_.list_paths(), make_text_reader())) {}

    const Selection& get_selection() const { return selection_; }

    ModelPaths fetch_files() {
        const auto get_file = [this](const std::string& path) { return remote_.get_file(path); };
        const auto files = selection_.files | std::views::transform(get_file) | std::ranges::to<std::vector>();
        if (!filter_missing(files).empty()) {
            if (selection_.model.empty()) reject_unsupported_model(selection_, remote_, make_text_reader());
            if (!selection_.hint.empty()) settings_.log("note: " + selection_.hint);
            download_missing(files);
        }
        // Publish last, so that an interrupted download neither looks complete nor hides the previous snapshot.
        cache_.publish_snapshot(remote_.get_commit(), files);
        return resolve_paths(selection_, cache_.get_snapshot_path(remote_.get_commit()));
    }

private:
    // Erasing from a copy instead triggers a false -Wfree-nonheap-object in GCC 16.
    std::vector<RemoteFile> filter_missing(std::span<const RemoteFile> files) const {
        const auto is_missing = [this](const RemoteFile& file) { return !cache_.has_file(remote_.get_commit(), file); };
        std::vector<RemoteFile> missing_files;
        std::ranges::copy_if(files, std::back_inserter(missing_files), is_missing);
        return missing_files;
    }

    void download_missing(std::span<const RemoteFile> files) {
        const std::vector<RemoteFile> missing_files = filter_missing(files);
        cache_.prepare_download(missing_files);
        for (const RemoteFile& file : missing_files) download_blob(remote_, file, cache_, settings_);
    }

    TextReader make_text_reader() {
        return [this](const std::string& path) {
            const RemoteFile& file = remote_.get_file(path);
            download_missing(std::span(&file, 1));
            return decode_text(read_file(cache_.find_content_path(remote_.get_commit(), file), max_text_bytes), path);
        };
    }

    const Cache& cache_;
    const Settings& settings_;
    Remote remote_;
    Selection selection_;
};

/// Returns the message of the Error or filesystem_error being handled. Rethrows any other exception.
std::string describe_current_exception() {
    try {
        throw;
    } catch (const Error& error) {
        return error.what();
    } catch (const std::filesystem::filesystem_error& error) {
        return std::format("{}: {}", error.path1().string(), error.code().message());
    }
}

ModelPaths find_or_download(const ModelSpec& spec, const Settings& settings) {
    const Cache cache(settings.cache_directory, spec.repository);
    std::optional<CachedCopy> cached = find_in_cache(spec, cache);
    if (settings.is_offline) {
        if (cached) return cached->model;
        throw_error("the model is not in {}, and offline mode is on", settings.cache_directory.string());
    }
    if (std::ranges::any_of(settings.token, [](unsigned char c) { return c <= ' ' || c > '~'; })) {
        throw_error("the Hugging Face token has a space or a character that is not printable ASCII");
    }

    if (!spec.allows_stale) cached.reset();
    try {
        ModelDownloader downloader(spec, cache, settings, cached ? cached_timeouts : uncached_timeouts);
        if (cached && !cached->has_auxiliary_file && has_auxiliary_file(downloader.get_selection())) cached.reset();
        return downloader.fetch_files();
    } catch (const std::runtime_error&) {
        if (!cached) throw;
        settings.log(std::format("note: using the cached copy of {} ({}), since the update failed: {}", spec.repository,
                                 cached->model.path.filename().string(), describe_current_exception()));
        return cached->model;
    }
}

}  // namespace

ModelSpec parse_model_spec(std::string_view text) {
    std::string_view rest = trim(text);
    for (const std::string_view prefix : {"https://", "huggingface.co/", "hf.co/"}) {
        if (rest.starts_with(prefix)) rest.remove_prefix(prefix.size());
    }
    ModelSpec spec;
    if (const size_t colon = rest.find(':'); colon != std::string_view::npos) {
        spec.quant = rest.substr(colon + 1);
        rest = rest.substr(0, colon);
    }
    if (to_lower(spec.quant) == "latest") spec.quant.clear();
    for (const std::string_view suffix : {"/", "/tree/main"}) {
        if (rest.ends_with(suffix)) rest.remove_suffix(suffix.size());
    }
    const size_t slash = rest.find('/');
    if (slash == std::string_view::npos || !is_valid_hub_name(rest.substr(0, slash)) ||
        !is_valid_hub_name(rest.substr(slash + 1))) {
        throw_error("expected a repository as OWNER/NAME[:QUANT], got '{}'", text);
    }
    spec.repository = rest;
    return spec;
}

ModelPaths fetch_model(const ModelSpec& spec, const Settings& settings) {
    const std::string name = spec.repository + (spec.quant.empty() ? "" : ":" + spec.quant);
    try {
        return find_or_download(spec, settings);
    } catch (const UnreachableError& error) {
        throw_error("cannot fetch {}: {}; to use a local file or directory, pass -m PATH", name, error.what());
    } catch (const std::runtime_error&) {
        throw_error("cannot fetch {}: {}", name, describe_current_exception());
    }
}

}  // namespace runnel::hub
