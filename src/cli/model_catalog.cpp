#include "cli/model_catalog.h"

#include <map>
#include <set>
#include <sstream>

#include <boost/property_tree/ini_parser.hpp>

#include "base/error.h"
#include "base/file.h"
#include "hub/selection.h"

namespace runnel {
namespace {

using SettingsByName = std::map<std::string, std::vector<PresetValue>>;

constexpr size_t max_presets_bytes = 4 << 20;

/// Lists `directory` without hidden files, such as the "._" files that macOS creates on non-native file systems.
std::set<std::filesystem::path> list_visible_entries(const std::filesystem::path& directory, std::error_code& error) {
    std::set<std::filesystem::path> paths;
    for (const auto& entry : std::filesystem::directory_iterator(directory, error)) {
        if (!entry.path().filename().string().starts_with('.')) paths.insert(entry.path());
    }
    return paths;
}

void add_model(const std::string& name, std::vector<PresetValue> settings, SettingsByName& models) {
    const std::string path = settings.front().value;
    if (const auto [it, is_new] = models.emplace(name, std::move(settings)); !is_new)
        throw_error("--models-dir: {} and {} both have the name \"{}\"; rename one", it->second[0].value, path, name);
}

/// Adds the models in `directory`, if it is readable. A single model is named DIRECTORY, and several DIRECTORY/STEM.
void add_subdirectory_models(const std::filesystem::path& directory, SettingsByName& models) {
    const std::string name = directory.filename().string();
    std::error_code ignored_error;
    std::map<hub::GgufRole, std::vector<std::string>> files_by_role;
    for (const std::filesystem::path& path : list_visible_entries(directory, ignored_error)) {
        const std::string file = path.filename().string();
        files_by_role[hub::parse_gguf_file_name(file).role].push_back(file);
    }
    const std::vector<std::string>& model_files = files_by_role[hub::GgufRole::Model];
    const std::vector<std::string>& mmprojs = files_by_role[hub::GgufRole::Mmproj];
    const std::vector<std::string>& drafters = files_by_role[hub::GgufRole::Drafter];
    if (model_files.empty() && std::filesystem::exists(directory / "config.json", ignored_error)) {
        add_model(name, {{"model", directory.string()}}, models);
    }
    for (const std::string& file : model_files) {
        std::vector<PresetValue> settings = {{"model", (directory / file).string()}};
        if (!mmprojs.empty()) settings.push_back({"mmproj", (directory / hub::match_mmproj(file, mmprojs)).string()});
        if (!drafters.empty()) settings.push_back({"model-draft", (directory / drafters.front()).string()});
        add_model(model_files.size() == 1 ? name : name + "/" + hub::parse_gguf_file_name(file).stem,
                  std::move(settings), models);
    }
}

SettingsByName scan_models_directory(const std::filesystem::path& directory) {
    std::error_code error;
    const std::set<std::filesystem::path> paths = list_visible_entries(directory, error);
    if (error) throw_error("--models-dir: cannot list {}: {}", directory.string(), error.message());
    SettingsByName models;
    for (const std::filesystem::path& path : paths) {
        if (std::filesystem::is_directory(path, error)) {
            add_subdirectory_models(path, models);
        } else if (const hub::GgufFileName file = hub::parse_gguf_file_name(path.filename().string());
                   file.role == hub::GgufRole::Model) {
            add_model(file.stem, {{"model", path.string()}}, models);
        }
    }
    return models;
}

SettingsByName read_presets(const std::filesystem::path& path) {
    std::istringstream text(read_text_file(path, max_presets_bytes));
    boost::property_tree::ptree sections;
    try {
        read_ini(text, sections);
    } catch (const boost::property_tree::ini_parser_error& error) {
        throw_error("{}, line {}: {}", path.string(), error.line(), error.message());
    }
    SettingsByName presets;
    for (const auto& [name, keys] : sections) {
        if (keys.empty() && name != "version")
            throw_error("{}: {} is outside any section; put it under [*]", path.string(), name);
        for (const auto& [key, value] : keys) presets[name].push_back({key, value.data()});
    }
    return presets;
}

/// Extracts load-on-startup, and drops llama-server's stop-timeout and dedup-cache-models, which do not apply.
CatalogEntry make_entry(const std::string& name, std::vector<PresetValue> settings) try {
    CatalogEntry entry{name};
    for (PresetValue& setting : settings) {
        if (setting.key == "load-on-startup") {
            parse_value(setting.value, entry.load_on_startup);
        } else if (setting.key != "stop-timeout" && setting.key != "dedup-cache-models") {
            entry.settings.push_back(std::move(setting));
        }
    }
    return entry;
} catch (const Error& error) {
    throw_error("[{}] load-on-startup: {}", name, error.what());
}

}  // namespace

ModelCatalog read_model_catalog(const std::filesystem::path& directory, const std::filesystem::path& presets) {
    SettingsByName models = directory.empty() ? SettingsByName() : scan_models_directory(directory);
    SettingsByName sections = presets.empty() ? SettingsByName() : read_presets(presets);
    const std::vector<PresetValue> common = std::move(sections["*"]);
    sections.erase("*");
    for (const auto& [name, settings] : sections) models[name].append_range(settings);
    if (models.empty()) throw_error("no models in {}", (directory.empty() ? presets : directory).string());

    ModelCatalog catalog;
    for (auto& [name, settings] : models) {
        settings.insert(settings.begin(), common.begin(), common.end());
        catalog.entries.push_back(make_entry(name, std::move(settings)));
    }
    catalog.common = make_entry("*", common).settings;
    return catalog;
}

}  // namespace runnel
