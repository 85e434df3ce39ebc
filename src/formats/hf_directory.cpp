#include "formats/hf_directory.h"

#include <set>

#include "base/error.h"
#include "base/utf8.h"
#include "formats/hf_weight_files.h"
#include "formats/json_file.h"
#include "formats/safetensors.h"

namespace runnel {
namespace {

std::vector<std::string> list_sorted_file_names(const std::filesystem::path& directory) {
    std::set<std::string> names;
    std::error_code ignored_error;
    for (const auto& entry : std::filesystem::directory_iterator(directory, ignored_error))
        names.insert(entry.path().filename().string());
    return {names.begin(), names.end()};
}

[[noreturn]] void throw_missing_file(const std::filesystem::path& directory, std::string_view missing) {
    const std::string name = directory.string();
    if (is_present(directory / "adapter_config.json"))
        throw_error("{} is a LoRA adapter, not a model; specify its base model with --lora {}", name, name);
    for (const std::string& file : list_sorted_file_names(directory)) {
        if (!file.ends_with(".gguf")) continue;
        throw_error("{} has no {}; for a GGUF model specify the file itself, such as {}", name, missing,
                    (directory / file).string());
    }
    if (is_present(directory / "pytorch_model.bin") || is_present(directory / "pytorch_model.bin.index.json"))
        throw_error("{} has no {}; PyTorch .bin weights are not read, so save the model as safetensors", name, missing);
    throw_error("{} is not a complete model directory: it has no {}", name, missing);
}

void add_shard(HfDirectory& directory, const std::filesystem::path& shard) {
    for (Tensor& tensor : read_safetensors(shard)) {
        const std::string name = tensor.name;
        if (!directory.weights.emplace(normalize_hf_name(name), std::move(tensor)).second)
            throw_error("{}: tensor {} appears twice in the checkpoint", shard.string(), name);
    }
    directory.files.push_back(shard);
}

void add_weights(HfDirectory& directory) {
    const std::string weight_file = choose_weight_file(list_sorted_file_names(directory.path));
    if (weight_file.empty()) throw_missing_file(directory.path, "model.safetensors or model.safetensors.index.json");
    if (weight_file.ends_with(".safetensors")) return add_shard(directory, directory.path / weight_file);
    for (const std::string& name : list_shard_names(read_json_file(directory.path / weight_file))) {
        if (!is_present(directory.path / name))
            throw_error("{}: the shard {} is missing", directory.path.string(), name);
        add_shard(directory, directory.path / name);
    }
}

}  // namespace

std::filesystem::path HfDirectory::resolve_file(std::string_view name) const {
    for (const auto& directory : search_path) {
        if (is_present(directory / name)) return directory / name;
    }
    return path / name;
}

std::string HfDirectory::get_model_name() const {
    std::filesystem::path full_path = std::filesystem::absolute(path).lexically_normal();
    if (!full_path.has_filename()) full_path = full_path.parent_path();
    const std::string repository = full_path.parent_path().parent_path().filename().string();
    const bool is_cached = full_path.parent_path().filename() == "snapshots" && repository.starts_with("models--");
    return is_cached ? repository.substr(repository.rfind("--") + 2) : utf8::sanitize(full_path.filename().string());
}

HfDirectory read_hf_directory(const std::filesystem::path& path) {
    if (!is_present(path / "config.json")) throw_missing_file(path, "config.json");
    if (is_present(path / "hadamard_packing.json"))
        throw_error("{} has hadamard_packing.json, and Hadamard-transformed weights are not supported", path.string());
    const JsonNode config = read_json_file(path / "config.json");
    HfDirectory directory{read_architecture(config), path, config};
    directory.search_path = {path};
    const std::filesystem::path modules_path = path / "modules.json";
    directory.modules = read_modules(is_present(modules_path) ? read_json_file(modules_path) : JsonNode(), config);
    add_weights(directory);
    return directory;
}

}  // namespace runnel
