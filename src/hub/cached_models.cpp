#include "hub/cached_models.h"

#include <map>
#include <optional>
#include <ranges>

#include "hub/cache.h"
#include "hub/selection.h"

namespace runnel::hub {
namespace {

using ModelsByName = std::map<std::string, CachedModel>;

/// Adds the complete models among the `paths` of `snapshot`, except those whose name is already in `models`.
void add_snapshot_models(const std::string& repository, const std::filesystem::path& snapshot,
                         const std::vector<std::string>& paths, ModelsByName& models) {
    const auto try_select = [&](const ModelSpec& spec) -> std::optional<Selection> {
        try {
            return select_in_snapshot(spec, snapshot, paths);
        } catch (const std::runtime_error&) {
            return std::nullopt;  // a required file is missing
        }
    };
    const auto add_model = [&](const std::string& name, const Selection& selection, bool is_drafter) {
        int64_t size_bytes = 0;
        for (const std::string& path : selection.files) size_bytes += get_file_size(snapshot / path);
        const bool has_mmproj = !selection.mmproj.empty();
        models.emplace(name,
                       CachedModel{name, resolve_paths(selection, snapshot).path, size_bytes, has_mmproj, is_drafter});
    };
    for (const std::string& path : paths) {
        const GgufFileName file = parse_gguf_file_name(path.substr(path.rfind('/') + 1));
        if (file.role != GgufRole::Model && file.role != GgufRole::Drafter) continue;
        const bool is_drafter = file.role == GgufRole::Drafter;
        const auto by_path = try_select({.repository = repository, .file = path});
        if (!by_path) continue;
        // If the quantization type alone selects a different file, this file is listed under its full stem.
        const auto by_type = try_select({.repository = repository, .quant = file.quant, .is_drafter = is_drafter});
        const bool is_default_for_type = !file.quant.empty() && by_type && by_type->model == path;
        add_model(repository + ":" + (is_default_for_type ? file.quant : file.stem), *by_path, is_drafter);
    }
    if (const auto safetensors = try_select({.forces_safetensors = true})) add_model(repository, *safetensors, false);
}

}  // namespace

std::vector<CachedModel> list_cached_models(const std::filesystem::path& root) {
    ModelsByName models;
    for (const std::string& repository : Cache::list_repositories(root)) {
        const Cache cache(root, repository);
        for (const std::string& commit : cache.list_commits())
            add_snapshot_models(repository, cache.get_snapshot_path(commit), cache.list_paths(commit), models);
    }
    return models | std::views::values | std::ranges::to<std::vector>();
}

}  // namespace runnel::hub
