#include "hub/selection.h"

#include <algorithm>
#include <cctype>
#include <format>
#include <set>
#include <tuple>

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"
#include "base/text.h"
#include "formats/hf_weight_files.h"

namespace runnel::hub {
namespace {

using SortedPaths = std::vector<std::string>;

bool has_path(const SortedPaths& paths, const std::string& path) {
    return std::binary_search(paths.begin(), paths.end(), path);
}

bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

std::string to_ascii_upper(std::string tag) {
    for (char& c : tag) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
    return tag;
}

/// Parses a path of the form STEM-00001-of-00003.EXTENSION.
struct ShardName {
    std::string stem;
    int shard_number = 1;
    int shard_count = 0;  ///< 0 for a file that is not split
    std::string extension;

    explicit ShardName(const std::string& path)
        : stem(path.substr(0, path.rfind('.'))), extension(path.substr(stem.size())) {
        constexpr std::string_view pattern = "-00000-of-00000";
        const auto matches = [](char expected, char c) { return expected == '0' ? is_digit(c) : c == expected; };
        if (stem.size() < pattern.size() || !std::equal(pattern.rbegin(), pattern.rend(), stem.rbegin(), matches))
            return;
        shard_number = std::stoi(stem.substr(stem.size() - 14, 5));
        shard_count = std::stoi(stem.substr(stem.size() - 5));
        stem.resize(stem.size() - pattern.size());
    }
};

/// Adds all shards of `path` to `selection` and returns the first. Throws Error if one is missing.
std::string add_shards(const std::string& path, const SortedPaths& paths, Selection& selection) {
    const ShardName name(path);
    if (name.shard_count == 0) return selection.files.emplace_back(path);
    const size_t first = selection.files.size();
    for (int number = 1; number <= name.shard_count; ++number) {
        std::string file = std::format("{}-{:05}-of-{:05}{}", name.stem, number, name.shard_count, name.extension);
        if (!has_path(paths, file)) throw_error("{} is missing", file);
        selection.files.push_back(std::move(file));
    }
    return selection.files[first];
}

/// Returns whether `text` starts with a type name such as "q4_k_m", "iq4_xs" or "bf16".
bool has_type_prefix(std::string_view text) {
    const auto letter_count = static_cast<size_t>(std::find_if(text.begin(), text.end(), is_digit) - text.begin());
    const std::set<std::string_view> prefixes{"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
    return letter_count < text.size() && prefixes.contains(text.substr(0, letter_count));
}

/// The lowercased components of a GGUF file name. "sub/LFM2-350M-QAD-Q4_0.gguf" has the model "lfm2-350m", the quant
/// "qad-q4_0" and the type "q4_0".
struct GgufName {
    std::string path;
    std::string directory;
    std::string stem;
    std::string model;
    std::string quant;
    std::string type;

    explicit GgufName(const std::string& file) : path(file), directory(file.substr(0, file.rfind('/') + 1)) {
        stem = to_lower(ShardName(file.substr(directory.size())).stem);
        model = stem;
        for (size_t offset = stem.size(); offset-- > 0;) {
            const bool is_word_start = offset == 0 || std::string_view("-._").contains(stem[offset - 1]);
            if (!is_word_start || !has_type_prefix(stem.substr(offset))) continue;
            const size_t end = stem.find_first_of("-.", offset);
            type = stem.substr(offset, end - offset);
            for (const std::string_view method : {"-qad-", "-qat-", "-ud-"}) {
                if (stem.substr(0, offset).ends_with(method)) offset -= method.size() - 1;
            }
            quant = stem.substr(offset, end - offset);
            model = stem.substr(0, std::max<size_t>(offset, 1) - 1);
            break;
        }
    }

    bool is_mmproj() const { return stem.contains("mmproj"); }
    bool is_drafter() const { return stem.contains("dspark") || stem.contains("dflash"); }
    bool is_other_sidecar() const {
        return (stem.contains("imatrix") && quant.empty()) || stem.starts_with("mtp-") || stem.starts_with("eagle3-");
    }

    /// A `tag` that is only a type must equal `type`. A longer one, such as "350m-q4_0", may be a suffix of `stem`.
    bool matches(const std::string& tag) const {
        if (has_type_prefix(tag) && !tag.contains('-')) return tag == type;
        return stem == tag || stem.ends_with("-" + tag) || stem.ends_with("." + tag);
    }
};

size_t get_preference_rank(const std::string& quant, const std::vector<std::string>& preferred) {
    return std::find(preferred.begin(), preferred.end(), quant) - preferred.begin();
}

GgufName choose_model(const ModelSpec& spec, std::vector<GgufName> models) {
    // If the repository has both drafters and models, consider only the requested kind.
    const auto is_other_kind = [&](const GgufName& name) { return name.is_drafter() != spec.is_drafter; };
    if (!std::all_of(models.begin(), models.end(), is_other_kind)) std::erase_if(models, is_other_kind);

    if (!spec.quant.empty()) {
        std::set<std::string> available;
        for (const GgufName& name : models)
            available.insert(to_ascii_upper(name.quant.empty() ? name.stem : name.quant));
        std::erase_if(models, [&](const GgufName& name) { return !name.matches(to_lower(spec.quant)); });
        if (models.empty())
            throw_error("there is no {} file; the repository has {}", spec.quant, join_items(available, ", "));
    }
    const std::string repository = to_lower(spec.repository);
    return std::ranges::min(models, {}, [&](const GgufName& name) {
        const bool matches_repository =
            (repository + "-gguf").ends_with(name.model + "-gguf") || repository.ends_with(name.model + "-gguf");
        const bool has_method = name.quant != name.type;
        return std::tuple(get_preference_rank(name.type, {"q4_k_m", "q8_0", "q4_0"}), has_method, !matches_repository,
                          name.stem.size());
    });
}

std::string make_qad_hint(const ModelSpec& spec, const GgufName& chosen, const std::vector<GgufName>& models) {
    if (!spec.quant.empty() || !spec.file.empty() || chosen.quant == "qad-q4_0") return "";
    const auto is_qad = [&](const GgufName& name) { return name.quant == "qad-q4_0" && name.model == chosen.model; };
    if (std::none_of(models.begin(), models.end(), is_qad)) return "";
    return std::format("there is also {}:QAD-Q4_0, which was trained for Q4_0, the fastest type", spec.repository);
}

/// Prefers an mmproj named after `model`, in the model's type if that has 16 bits or more, and otherwise in Q8_0.
std::string choose_mmproj(const GgufName& model, const std::vector<GgufName>& mmprojs) {
    const bool is_quantized = model.quant.contains('q') || model.quant.contains("fp4");
    const std::vector<std::string> preferred{is_quantized ? "q8_0" : model.quant, "f16", "bf16", "f32", "q8_0"};
    const auto get_rank = [&](const GgufName& name) {
        return std::tuple(!name.stem.contains(model.model), name.directory != model.directory,
                          get_preference_rank(name.quant, preferred));
    };
    return std::ranges::min(mmprojs, {}, get_rank).path;
}

/// Returns whether `path` is a sentence-transformers module file, such as "1_Pooling/config.json".
bool is_module_file(const std::string& path) {
    const size_t slash = path.find('/');
    if (slash == std::string::npos || !is_digit(path[0]) || path.find('_') > slash) return false;
    return path.substr(slash) == "/config.json" || path.substr(slash) == "/model.safetensors";
}

Selection select_safetensors(const ModelSpec& spec, const SortedPaths& paths, const TextReader& read_text) {
    Selection selection;
    const std::string weights = choose_weight_file(paths);
    if (weights.empty() || !has_path(paths, "config.json")) {
        throw_error("there is {} config.json with model.safetensors",
                    spec.forces_safetensors ? "no" : "neither a GGUF model nor");
    }
    if (!spec.quant.empty()) {
        if (to_lower(spec.quant) != "q4_0" && to_lower(spec.quant) != "q8_0") {
            throw_error("there are no GGUF files, and safetensors load unquantized, as Q4_0 or as Q8_0, but not as {}",
                        spec.quant);
        }
        selection.quantization_type = spec.quant;
    }
    for (const char* file :
         {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
          "chat_template.jinja", "chat_template.json", "preprocessor_config.json", "processor_config.json",
          "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "hadamard_packing.json"}) {
        if (has_path(paths, file)) selection.files.emplace_back(file);
    }
    if (has_path(paths, "modules.json"))
        std::ranges::copy_if(paths, std::back_inserter(selection.files), is_module_file);
    selection.files.push_back(weights);
    if (weights.ends_with(".safetensors")) return selection;
    for (const std::string& shard : list_shard_names(JsonNode::parse(read_text(weights), weights))) {
        if (!has_path(paths, shard)) throw_error("{} is missing", shard);
        selection.files.push_back(shard);
    }
    return selection;
}

}  // namespace

GgufFileName parse_gguf_file_name(const std::string& file_name) {
    const ShardName shard(file_name);
    if (to_lower(shard.extension) != ".gguf" || shard.shard_number != 1) return {};
    const GgufName name(file_name);
    if (name.is_other_sidecar()) return {};
    const GgufRole role = name.is_drafter() ? GgufRole::Drafter : GgufRole::Model;
    return {name.is_mmproj() ? GgufRole::Mmproj : role, shard.stem, to_ascii_upper(name.quant)};
}

std::string match_mmproj(const std::string& model, const std::vector<std::string>& mmprojs) {
    return choose_mmproj(GgufName(model), std::vector<GgufName>(mmprojs.begin(), mmprojs.end()));
}

Selection select_files(const ModelSpec& spec, std::vector<std::string> paths, const TextReader& read_text) {
    std::sort(paths.begin(), paths.end());
    if (spec.forces_safetensors) return select_safetensors(spec, paths, read_text);
    std::vector<GgufName> models;
    std::vector<GgufName> mmprojs;
    for (const std::string& path : paths) {
        if (!to_lower(path).ends_with(".gguf")) continue;
        GgufName name(path);
        if (!name.is_other_sidecar()) (name.is_mmproj() ? mmprojs : models).push_back(std::move(name));
    }
    if (!spec.file.empty() && !has_path(paths, spec.file)) throw_error("there is no file {}", spec.file);
    if (spec.file.empty() && models.empty()) return select_safetensors(spec, paths, read_text);

    const GgufName model = spec.file.empty() ? choose_model(spec, models) : GgufName(spec.file);
    Selection selection;
    selection.model = add_shards(model.path, paths, selection);
    selection.hint = make_qad_hint(spec, model, models);
    if (spec.includes_mmproj && !mmprojs.empty() && !model.is_mmproj() && !model.is_drafter()) {
        selection.mmproj = add_shards(choose_mmproj(model, mmprojs), paths, selection);
    }
    return selection;
}

Selection select_in_snapshot(const ModelSpec& spec, const std::filesystem::path& snapshot,
                             std::vector<std::string> paths) {
    return select_files(spec, std::move(paths),
                        [&](const std::string& path) { return read_text_file(snapshot / path, max_text_bytes); });
}

ModelPaths resolve_paths(const Selection& selection, const std::filesystem::path& snapshot) {
    return {.path = selection.model.empty() ? snapshot : snapshot / selection.model,
            .mmproj = selection.mmproj.empty() ? std::filesystem::path() : snapshot / selection.mmproj,
            .quantization_type = selection.quantization_type};
}

}  // namespace runnel::hub
