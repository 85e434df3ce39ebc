#include "batch/fingerprint.h"

#include <algorithm>
#include <cstring>
#include <set>

#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "batch/v1_model_checksum.h"
#include "engine/loaded_model.h"
#include "models/default_sampling.h"
#include "models/model_check.h"
#include "service/image_url.h"

namespace runnel::batch {
namespace {

uint32_t truncate_digest(const Sha256& digest) {
    uint32_t prefix = 0;
    std::memcpy(&prefix, digest.data(), sizeof prefix);
    return prefix;
}

void add_file_content(Hasher& hasher, const std::filesystem::path& path) {
    constexpr uint64_t block_bytes = 256 << 10;
    const InputFile file(path);
    std::vector<std::byte> block;
    for (uint64_t offset = 0; offset < file.size(); offset += block.size()) {
        block.resize(std::min(block_bytes, file.size() - offset));
        file.read(offset, block);
        hasher.add(compute_checksum(block));
    }
}

uint32_t hash_model_files(const Checkpoint& text, const std::optional<Checkpoint>& vision,
                          std::span<const AdapterConfig> adapters) {
    Hasher hasher;
    std::set<std::filesystem::path> hashed_paths;  // in a model directory, the vision tower shares these files
    const auto add_checkpoint = [&](const Checkpoint& checkpoint) {
        // For a directory, the metadata represents its config, tokenizer and template files.
        for (const MetadataEntry& entry : checkpoint.metadata.get_entries()) {
            if (entry.key != "general.name") hasher.add(entry.key, entry.bytes);
        }
        for (const std::filesystem::path& path : checkpoint.files) {
            if (hashed_paths.insert(path).second) add_file_content(hasher, path);
        }
    };
    add_checkpoint(text);
    if (vision) add_checkpoint(*vision);
    for (const AdapterConfig& adapter : adapters) {
        hasher.add(adapter.scale);
        if (std::filesystem::is_directory(adapter.path)) {
            add_file_content(hasher, adapter.path / "adapter_config.json");
            add_file_content(hasher, adapter.path / "adapter_model.safetensors");
        } else {
            add_file_content(hasher, adapter.path);
        }
    }
    return truncate_digest(hasher.finish());
}

template <typename Value>
Json to_json_or_null(const std::optional<Value>& value) {
    return value ? Json(*value) : Json();
}

/// Returns the options that can change a result. The others affect only speed, memory use or the log.
Json serialize_options(const ServiceOptions& options) {
    const SamplingOverrides& sampling = options.sampling;
    const DryOptions& dry = sampling.dry;
    const EngineOptions& engine = options.engine;
    const ImageOptions& images = options.images;
    Json settings;
    settings["aliases"] = options.aliases;
    for (const AdapterConfig& adapter : options.files.adapters) {  // a request's `model` can name one
        settings["adapter_names"].push_back(std::filesystem::weakly_canonical(adapter.path).filename().string());
    }
    settings["quantize"] = to_json_or_null(options.files.quantize);
    settings["context"] = engine.context_length;
    settings["quantized_keys"] = is_quantized(engine.key_type);
    settings["quantized_values"] = is_quantized(engine.value_type);
    settings["gpu"] = engine.gpu != GpuPolicy::Never;
    settings["gpu_exact"] = engine.gpu != GpuPolicy::Never && engine.gpu_batch_invariant;
    settings["pooling"] = to_json_or_null(engine.pooling);
    settings["temperature"] = to_json_or_null(sampling.temperature);
    settings["top_k"] = to_json_or_null(sampling.top_k);
    settings["top_p"] = to_json_or_null(sampling.top_p);
    settings["min_p"] = to_json_or_null(sampling.min_p);
    settings["repeat_penalty"] = to_json_or_null(sampling.repeat_penalty);
    settings["frequency_penalty"] = to_json_or_null(sampling.frequency_penalty);
    settings["presence_penalty"] = to_json_or_null(sampling.presence_penalty);
    settings["repeat_last_n"] = to_json_or_null(sampling.repeat_last_n);
    settings["typical_p"] = to_json_or_null(sampling.typical_p);
    settings["top_n_sigma"] = to_json_or_null(sampling.top_n_sigma);
    settings["samplers"] = to_json_or_null(sampling.order);
    settings["dry"] = Json::array({dry.multiplier, dry.base, dry.allowed_length, dry.last_n, dry.breakers});
    settings["xtc"] = Json::array({sampling.xtc.probability, sampling.xtc.threshold});
    settings["max_tokens"] = to_json_or_null(options.max_tokens);
    settings["seed"] = to_json_or_null(options.seed);
    settings["ignore_eos"] = options.ignore_eos;
    settings["schema"] = options.schema ? *options.schema : Json();
    settings["grammar"] = options.grammar;
    settings["chat_template"] = options.chat_template;
    settings["chat_template_kwargs"] = options.chat_template_kwargs;
    settings["reasoning_format"] = options.reasoning.format;
    settings["reasoning"] = options.reasoning.is_enabled;
    settings["reasoning_budget"] = to_json_or_null(options.reasoning.budget_tokens);
    settings["reasoning_preserve"] = to_json_or_null(options.reasoning.preserve);
    settings["prefill_assistant"] = options.prefill_assistant;
    settings["tool_grammar"] = options.tool_grammar;
    settings["image_max_tiles"] = to_json_or_null(images.max_tiles);
    settings["image_min_tiles"] = to_json_or_null(images.min_tiles);
    settings["image_max_tokens"] = to_json_or_null(images.max_tokens);
    settings["image_min_tokens"] = to_json_or_null(images.min_tokens);
    settings["image_thumbnail"] = to_json_or_null(images.thumbnail);
    settings["image_bicubic"] = to_json_or_null(images.bicubic);
    settings["remote_images"] = images.allow_remote_urls;
    settings["media_path"] =
        images.media_directory.empty() ? "" : std::filesystem::canonical(images.media_directory).string();
    settings["norm"] = options.retrieval.norm;
    settings["truncate"] = options.retrieval.truncate;
    return settings;
}

uint32_t hash_settings(const ServiceOptions& options, const Checkpoint& text, bool has_vision) {
    Hasher hasher;
    // Default values are omitted, so that adding an option does not invalidate stored results.
    const Json defaults = serialize_options({});
    const Json settings = serialize_options(options);
    for (const auto& [name, value] : settings.items()) {
        if (value != defaults.value(name, Json())) hasher.add(name, dump_json(value));
    }
    const ModelSummary model = check_model(text);
    if (model.text_kind == TextModelKind::Generator) {
        // These depend on the model's file name as well as its content.
        const SamplingOptions sampling = get_default_sampling(text, model.vocabulary_size, has_vision);
        hasher.add(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.repeat_penalty);
    } else if (options.engine.context_length > 0) {
        hasher.add(options.engine.get_max_batch_tokens());  // limits the length of a text
    }
    return truncate_digest(hasher.finish());
}

}  // namespace

uint32_t Fingerprint::hash_line_settings(std::string_view request) const {
    if (images.media_directory.empty()) return settings_hash;
    uint32_t hash = settings_hash;
    const auto hash_image = [&](int /*depth*/, Json::parse_event_t /*event*/, const Json& value) {
        const auto* url = value.get_ptr<const std::string*>();
        if (url == nullptr || to_lower(url->substr(0, 7)) != "file://") return true;
        try {
            hash = truncate_digest(Hasher().add(hash, read_image_url(*url, images)).finish());
        } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the request reports an unreadable image
        }
        return true;
    };
    std::ignore = Json::parse(request, hash_image, /*allow_exceptions=*/false);
    return hash;
}

Fingerprint compute_fingerprint(const ServiceOptions& options) {
    const Checkpoint text = open_checkpoint(options.files.model);
    const std::optional<Checkpoint> vision = open_vision_checkpoint(options.files);
    const uint32_t settings_hash = hash_settings(options, text, vision.has_value());
    return {.model_hash = hash_model_files(text, vision, options.files.adapters),
            .settings_hash = settings_hash,
            .v1_model_checksum = compute_v1_model_checksum(options.files),
            .images = options.images};
}

}  // namespace runnel::batch
