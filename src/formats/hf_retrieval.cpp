#include "formats/hf_retrieval.h"

#include <algorithm>

#include "formats/file_checks.h"
#include "formats/hf_config.h"
#include "formats/hf_directory.h"
#include "formats/json_file.h"
#include "formats/retrieval_keys.h"
#include "formats/safetensors.h"

namespace runnel {
namespace {

std::string read_module_directory(const JsonNode& module) {
    const JsonNode path = module["path"];
    auto name = path.as<std::string>();
    if (name.empty() || name.starts_with('.') || !is_base_name(name)) path.reject("it must name a subdirectory");
    return name;
}

/// Reads "pooling_mode", or the per-mode boolean flags that older versions save.
Pooling read_pooling(const JsonNode& config) {
    struct Mode {
        std::string_view name;
        std::string_view key;
        Pooling pooling;
    };
    constexpr Mode modes[] = {{"cls", "pooling_mode_cls_token", Pooling::First},
                              {"mean", "pooling_mode_mean_tokens", Pooling::Mean},
                              {"lasttoken", "pooling_mode_lasttoken", Pooling::Last}};
    constexpr std::string_view reason = "exactly one of the modes cls, mean and lasttoken is supported";
    Pooling pooling = Pooling::None;
    for (const auto& [key, value] : config.get_members()) {
        const bool is_mode_key = key == "pooling_mode";
        if (!is_mode_key && !(key.starts_with("pooling_mode_") && value.value_or(false))) continue;
        const Mode* const mode =
            std::ranges::find_if(modes, [&](const Mode& m) { return is_mode_key ? value == m.name : key == m.key; });
        if (mode == std::end(modes) || (pooling != Pooling::None && pooling != mode->pooling)) value.reject(reason);
        pooling = mode->pooling;
    }
    if (pooling == Pooling::None) config["pooling_mode"].reject(reason);
    // include_prompt = false is unsupported, because a request does not specify where its prefix ends.
    if (pooling != Pooling::Last) require_value(config["include_prompt"], true);
    return pooling;
}

/// Adds the projection of the Dense module in `directory`, truncated to `max_rows` output dimensions.
void add_dense_module(const std::filesystem::path& directory, int64_t max_rows, Checkpoint& checkpoint) {
    const JsonNode config = read_json_file(directory / "config.json");
    const JsonNode activation = config["activation_function"];
    if (!activation.as<std::string>().ends_with("Identity")) activation.reject("only Identity is supported");
    require_value(config["bias"], false);
    require_value(config["use_residual"], false);

    const std::filesystem::path file = directory / "model.safetensors";
    std::vector<Tensor> tensors = read_safetensors(file);
    if (tensors.size() != 1 || tensors[0].name != "linear.weight" || tensors[0].shape.size() != 2)
        throw_error("{} must contain exactly one tensor, the matrix linear.weight", file.string());
    tensors[0].name = "dense_2.weight";
    tensors[0].shape[1] = std::min(tensors[0].shape[1], max_rows);
    checkpoint.metadata.set("lfm2.embedding_length_out", static_cast<uint32_t>(tensors[0].count_rows()));
    checkpoint.tensors.push_back(std::move(tensors[0]));
    checkpoint.files.push_back(file);
}

void copy_count(const JsonNode& setting, std::string_view key, Metadata& metadata) {
    if (setting) metadata.set(key, setting.get_count());
}

void add_skip_list(const JsonNode& list, Metadata& metadata) {
    std::vector<std::string> words;
    for (const JsonNode& word : list.get_items()) words.push_back(word.as<std::string>());
    metadata.set(retrieval_keys::skipped_words, words);
}

void add_prompts(const JsonNode& settings, Metadata& metadata) {
    std::vector<std::string> names;
    std::vector<std::string> prompts;
    for (const auto& [name, prompt] : settings["prompts"].get_members()) {
        names.push_back(name);
        prompts.push_back(prompt.value_or<std::string>(""));
    }
    if (!names.empty()) {
        metadata.set(retrieval_keys::prompt_names, names);
        metadata.set(retrieval_keys::prompts, prompts);
    }
    if (const JsonNode name = settings["default_prompt_name"]) {
        const JsonNode prompt = settings["prompts"][name.as<std::string>()];
        if (!prompt) name.reject("prompts has no such key");
        metadata.set(retrieval_keys::default_prompt, prompt.as<std::string>());
    }
}

/// Adds PyLate's settings. Omitted prefixes, lengths and skip lists get the loader's defaults.
void add_pylate_settings(const JsonNode& settings, Metadata& metadata) {
    if (!metadata.find<std::string>(retrieval_keys::default_prompt).value_or("").empty())
        settings["default_prompt_name"].reject("a default prompt is not supported in a PyLate model");
    for (const auto& [setting, key] : {std::pair{"query_prefix", retrieval_keys::query_prefix},
                                       {"document_prefix", retrieval_keys::document_prefix}}) {
        if (settings[setting]) metadata.set(key, settings[setting].as<std::string>());
    }
    copy_count(settings["query_length"], retrieval_keys::query_tokens, metadata);
    copy_count(settings["document_length"], retrieval_keys::max_tokens, metadata);
    metadata.set(retrieval_keys::pads_queries, settings["do_query_expansion"].value_or(true));
    metadata.set(retrieval_keys::attends_to_padding, settings["attend_to_expansion_tokens"].value_or(false));
    if (settings["skiplist_words"]) add_skip_list(settings["skiplist_words"], metadata);
}

/// Adds the settings that sentence-transformers' MultiVectorEncoder saves. Omitted features are disabled.
void add_multi_vector_settings(const JsonNode& prompts, const JsonNode& transformer, const JsonNode& mask,
                               Metadata& metadata) {
    metadata.set(retrieval_keys::query_prefix, prompts["query"].value_or<std::string>(""));
    metadata.set(retrieval_keys::document_prefix, prompts["document"].value_or<std::string>(""));
    const JsonNode expansion = transformer["query_expansion"];
    require_value<std::string>(expansion["strategy"], "fixed");
    const auto max_tokens = static_cast<uint32_t>(metadata.find<int64_t>(retrieval_keys::max_tokens).value_or(0));
    const JsonNode query_length = select_present({expansion["length"], transformer["query_length"]});
    metadata.set(retrieval_keys::query_tokens,
                 max_tokens > 0 ? query_length.get_count_or(max_tokens) : query_length.get_count());
    copy_count(transformer["document_length"], retrieval_keys::max_tokens, metadata);
    metadata.set(retrieval_keys::pads_queries, static_cast<bool>(expansion));
    metadata.set(retrieval_keys::attends_to_padding, expansion["attend"].value_or(false));
    if (expansion["token"]) metadata.set(retrieval_keys::padding_token, expansion["token"].as<std::string>());

    add_skip_list(mask["skiplist_words"], metadata);
    const JsonNode tasks = mask["skiplist_tasks"];
    if (tasks && (tasks.get_items().size() != 1 || tasks.get_items()[0] != "document"))
        tasks.reject("only the document task is supported");
    if (const JsonNode kept_ids = mask["keep_only_token_ids"]; !kept_ids.get_items().empty())
        kept_ids.reject("token filtering is not supported");
}

}  // namespace

HfModules read_modules(const JsonNode& modules, const JsonNode& config) {
    const HfArchitecture architecture = read_architecture(config);
    HfModules result;
    bool has_normalize = false;
    for (const JsonNode& module : modules.get_items()) {
        const JsonNode type = module["type"];
        const auto name = type.as<std::string>();
        if (name.ends_with("Transformer")) continue;
        if (architecture.family != ModelFamily::Lfm2 || architecture.has_vision)
            type.reject("that is an embedding model, and only those built on LFM2's dense text model are supported");
        // Pooling and a linear projection commute, so only the position of Normalize matters.
        if (name.ends_with("Pooling") && !result.pooling && !has_normalize) {
            result.pooling = read_module_directory(module);
        } else if (name.ends_with("Dense") && !result.dense && !has_normalize) {
            result.dense = read_module_directory(module);
        } else if (name.ends_with("MultiVectorMask") && result.dense && !result.mask) {
            result.mask = read_module_directory(module);
        } else if (name.ends_with("Normalize")) {
            has_normalize = true;
        } else {
            type.reject(
                "the supported modules are Transformer, Pooling, Dense, MultiVectorMask and Normalize, once each");
        }
    }
    if (architecture.is_headless && !architecture.is_bidirectional && !result.pooling && !result.dense) {
        config["architectures"].reject(
            "that is an embedding model, and modules.json is missing or has no Pooling or Dense module");
    }
    return result;
}

void add_retrieval_head(const HfDirectory& source, Checkpoint& checkpoint) {
    const std::filesystem::path& directory = source.path;
    const HfModules& modules = source.modules;
    Metadata& metadata = checkpoint.metadata;
    if (source.is_bidirectional) metadata.set("lfm2.attention.causal", false);
    if (!modules.pooling && !modules.dense) return;

    metadata.set(retrieval_keys::version, retrieval_keys::current_version);
    const JsonNode transformer = read_json_file_if_present(directory / "sentence_bert_config.json");
    require_value(transformer["do_lower_case"], false);
    // Newer versions store the limit in the tokenizer config, where a very large number means no limit.
    const JsonNode tokenizer = read_json_file_if_present(directory / "tokenizer_config.json");
    const JsonNode limit = select_present({transformer["max_seq_length"], tokenizer["model_max_length"]});
    if (limit && limit.as<double>() < INT_MAX) metadata.set(retrieval_keys::max_tokens, limit.get_count());

    const JsonNode settings = read_json_file_if_present(directory / "config_sentence_transformers.json");
    add_prompts(settings, metadata);
    // A request can override truncate_dim only for a pooled vector; for token vectors the projection is truncated.
    const JsonNode dimensions = settings["truncate_dim"];
    if (modules.dense)
        add_dense_module(directory / *modules.dense, modules.pooling ? INT_MAX : dimensions.get_count_or(INT_MAX),
                         checkpoint);
    if (modules.pooling) {
        copy_count(dimensions, retrieval_keys::dimensions, metadata);
        const Pooling pooling = read_pooling(read_json_file(directory / *modules.pooling / "config.json"));
        metadata.set("lfm2.pooling_type", static_cast<uint32_t>(pooling));
        return;
    }
    if (const JsonNode mask = tokenizer["mask_token"])
        metadata.set(retrieval_keys::padding_token, (mask.is_object() ? mask["content"] : mask).as<std::string>());
    if (!modules.mask) return add_pylate_settings(settings, metadata);
    add_multi_vector_settings(settings["prompts"], transformer,
                              read_json_file(directory / *modules.mask / "config.json"), metadata);
}

}  // namespace runnel
