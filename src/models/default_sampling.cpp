#include "models/default_sampling.h"

#include <algorithm>
#include <cctype>
#include <string>

#include "base/text.h"

namespace runnel {
namespace {

// The recommendations of the model cards.
const SamplingOptions llama_cpp_defaults{.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F};
const SamplingOptions lfm2_defaults{.temperature = 0.3F, .min_p = 0.15F, .repeat_penalty = 1.05F};
const SamplingOptions lfm25_defaults{.temperature = 0.1F, .top_k = 50, .repeat_penalty = 1.05F};
const SamplingOptions thinking_defaults{.temperature = 0.05F, .top_k = 50, .repeat_penalty = 1.05F};
const SamplingOptions large_reasoning_defaults{.temperature = 0.2F, .top_k = 80, .repeat_penalty = 1.05F};
const SamplingOptions lfm25_2_6b_defaults{.temperature = 0.1F, .top_k = 50, .repeat_penalty = 1.1F};
const SamplingOptions lfm3_defaults{.temperature = 0.1F, .top_k = 50, .repeat_penalty = 1.1F};
const SamplingOptions extraction_defaults{.temperature = 0};
const SamplingOptions math_defaults{.temperature = 0.6F, .top_p = 0.95F, .min_p = 0.1F, .repeat_penalty = 1.05F};
const SamplingOptions translation_defaults{.temperature = 0.5F, .min_p = 0.1F, .repeat_penalty = 1.05F};
const SamplingOptions vision_defaults{.temperature = 0.1F, .min_p = 0.15F, .repeat_penalty = 1.05F};
const SamplingOptions large_vision_defaults{.temperature = 0.2F, .top_k = 50};

/// Lowercases `name` and puts a space around each word: "LFM2.5-VL" becomes " lfm2 5 vl ".
std::string normalize_name(std::string_view name) {
    std::string words = " " + to_lower(name) + " ";
    std::ranges::replace_if(words, [](unsigned char c) { return std::isalnum(c) == 0; }, ' ');
    return words;
}

/// Concatenates the model's normalized names that contain "lfm2", most reliable first. `general.name` is often a hash
/// or a provisional name.
std::string collect_model_names(const Checkpoint& model) {
    const auto read_string = [&](const char* name) { return model.metadata.find<std::string>(name).value_or(""); };
    std::string repository;  // directory name in the Hugging Face cache
    for (const std::filesystem::path& part : model.path) {
        if (part.string().starts_with("models--")) repository = part.string();
    }
    std::string names;
    for (const std::string& name : {repository, model.path.filename().string(), read_string("general.name"),
                                    read_string("general.basename") + " " + read_string("general.finetune")}) {
        if (to_lower(name).contains("lfm2")) names += normalize_name(name);
    }
    return names.empty() ? normalize_name(read_string("general.base_model.0.name")) : names;
}

bool is_generation_2_5(const std::string& names, const Metadata& metadata) {
    if (const size_t family = names.find("lfm2"); family != std::string::npos) {
        const std::string_view name = std::string_view(names).substr(family);
        return name.starts_with("lfm2 5 ") || name.starts_with("lfm25 ");
    }
    const std::string chat_template = metadata.find<std::string>("tokenizer.chat_template").value_or("");
    return chat_template.contains("List of tools:") && !chat_template.contains("tool_list_start");
}

SamplingOptions get_recommended_sampling(const Checkpoint& model, int vocab_size, bool has_vision_tower) {
    const auto architecture = model.metadata.get<std::string>("general.architecture");
    if (architecture == "llama") return llama_cpp_defaults;
    if (architecture == "lfm3") return lfm3_defaults;
    const auto read_size = [&](auto key) { return model.metadata.find<int64_t>(architecture + key).value_or(0); };
    const int64_t layer_count = read_size(".block_count");
    const bool has_large_vocab = vocab_size > 100'000;  // 128,000 or 65,536; fine-tunes add a few
    const std::string names = collect_model_names(model);

    if (names.contains(" extract ") || names.contains(" rag ")) return extraction_defaults;
    if (names.contains(" lfm2 350m math ")) return math_defaults;
    if (names.contains(" enjp mt ")) return translation_defaults;
    if (has_vision_tower || names.contains(" vl ")) return has_large_vocab ? large_vision_defaults : vision_defaults;
    if (layer_count == 40 || layer_count == 14) return lfm25_defaults;  // 24B-A2B of either generation, and 230M
    if (has_large_vocab) return layer_count == 30 ? lfm25_2_6b_defaults : large_reasoning_defaults;  // or 8B-A1B
    const bool has_lfm2_dimensions = layer_count == 24 || layer_count == 30 || read_size(".embedding_length") == 1536;
    const bool is_first_jp_release = names.contains(" jp ") && !names.contains(" jp 202606 ");
    if (has_lfm2_dimensions || !is_generation_2_5(names, model.metadata) || is_first_jp_release) return lfm2_defaults;
    return names.contains(" thinking ") ? thinking_defaults : lfm25_defaults;
}

}  // namespace

SamplingOptions get_default_sampling(const Checkpoint& model, int vocab_size, bool has_vision_tower) {
    SamplingOptions options = get_recommended_sampling(model, vocab_size, has_vision_tower);
    const auto apply_override = [&]<typename T>(const char* name, T& setting, double min_value) {
        const auto value = model.metadata.find<double>(std::string("general.sampling.") + name);
        if (value && *value >= min_value && *value <= 1e9) setting = static_cast<T>(*value);
    };
    apply_override("temp", options.temperature, 0);
    apply_override("top_k", options.top_k, 0);
    apply_override("top_p", options.top_p, 0);
    apply_override("min_p", options.min_p, 0);
    apply_override("penalty_repeat", options.repeat_penalty, 0.01);
    apply_override("penalty_last_n", options.repeat_last_n, -1);
    return options;
}

}  // namespace runnel
