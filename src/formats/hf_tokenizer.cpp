#include "formats/hf_tokenizer.h"

#include <algorithm>
#include <charconv>
#include <format>

#include "base/error.h"
#include "base/file.h"
#include "formats/json_file.h"
#include "formats/token_types.h"

namespace runnel {
namespace {

constexpr int64_t max_vocab_size = 1 << 22;
constexpr size_t max_template_file_bytes = 1 << 20;

/// The text and type of each token, indexed by embedding row.
struct TokenTable {
    std::string source;
    std::vector<std::string> texts;
    std::vector<int32_t> types;

    TokenTable(std::string file, int64_t vocab_size)
        : source(std::move(file)), texts(vocab_size), types(vocab_size, token_types::unused) {
        for (int64_t id = 0; id < vocab_size; ++id) texts[id] = std::format("[PAD{}]", id);
    }

    void set_token(size_t id, std::string_view text, int32_t type) {
        if (id >= texts.size()) {
            throw_error(
                "{}: token \"{}\" has id {}, but the embedding has {} rows; were tokens added without resizing it?",
                source, text, id, texts.size());
        }
        texts[id] = text;
        types[id] = type;
    }

    void set_added_token(size_t id, const JsonNode& token) {
        const auto text = token["content"].as<std::string>();
        const bool is_control = token["special"].value_or(false) || (text.starts_with("<|") && text.ends_with("|>"));
        set_token(id, text, is_control ? token_types::control : token_types::user_defined);
    }

    /// Throws Error if U+0120, the space token of every byte-level vocabulary, was lost by a wrong text encoding.
    void check_encoding() const {
        if (std::ranges::count(types, token_types::normal) < 256) return;
        if (std::ranges::contains(texts, "\u0120")) return;
        throw_error("{} has no token for a space (\u0120); was it read or saved in an encoding other than UTF-8?",
                    source);
    }

    /// Returns the ID of `token`, which is a string or an object with a "content" string.
    std::optional<uint32_t> find_id(const JsonNode& token) const {
        if (!token) return std::nullopt;
        const auto text = (token.is_object() ? token["content"] : token).as<std::string>();
        const auto found = std::ranges::find(texts, text);
        return found == texts.end() ? std::nullopt : std::optional<uint32_t>(found - texts.begin());
    }
};

void replace_all(std::string& text, std::string_view from, std::string_view to) {
    for (size_t offset = 0; (offset = text.find(from, offset)) != std::string::npos; offset += to.size())
        text.replace(offset, from.size(), to);
}

std::string parse_merge(const JsonNode& merge) {
    if (merge.is_string()) return merge.as<std::string>();
    const std::vector<JsonNode> pair = merge.get_items();
    if (pair.size() != 2) merge.reject("a merge must be two tokens");
    return pair[0].as<std::string>() + ' ' + pair[1].as<std::string>();
}

/// Returns the items under `list_key` if `stage` is a Sequence, and `stage` alone otherwise.
std::vector<JsonNode> list_pipeline_steps(const JsonNode& stage, std::string_view list_key) {
    if (!stage) return {};
    return stage["type"].as<std::string>() == "Sequence" ? stage[list_key].get_items() : std::vector{stage};
}

/// Normalizes `pattern` before comparing, because the two LFM2 vocabularies write the same regex differently.
bool is_lfm2_pattern(std::string pattern) {
    if (pattern.size() > 256) return false;
    replace_all(pattern, "(?i:'s|'t|'re|'ve|'m|'ll|'d)", "'(?i:[sdmt]|ll|ve|re)");
    replace_all(pattern, R"(\s*[\r\n]+)", R"(\s*[\r\n])");
    for (const std::string_view possessive : {"?+", "++", "*+"})
        replace_all(pattern, possessive, possessive.substr(0, 1));
    if (pattern.ends_with('+')) pattern.pop_back();
    return pattern == R"('(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|)"
                      R"(\s*[\r\n]|\s+(?!\S)|\s)";
}

const char* identify_pre_tokenizer(const JsonNode& stage, ModelFamily family) {
    const std::vector<JsonNode> steps = list_pipeline_steps(stage, "pretokenizers");
    const auto has_type = [](const JsonNode& step, const char* type) { return step["type"].as<std::string>() == type; };
    if (!steps.empty() && steps.size() <= 2 && has_type(steps.back(), "ByteLevel") &&
        !steps.back()["add_prefix_space"].value_or(false)) {
        const JsonNode& first = steps.front();
        if (steps.back()["use_regex"].value_or(true)) {
            if (steps.size() == 1) return "gpt-2";
            if (has_type(first, "Digits") && first["individual_digits"].value_or(false)) return "smollm";
        } else if (has_type(first, "Split") && is_lfm2_pattern(first["pattern"]["Regex"].value_or<std::string>(""))) {
            return family == ModelFamily::Llama ? "llama-bpe" : "lfm2";
        }
    }
    stage.reject("the supported pre-tokenizers are the byte-level ones of LFM2, Llama 3, SmolLM and GPT-2");
}

/// Returns the token that the post-processor prepends to a text, or a missing node.
JsonNode find_leading_token(const JsonNode& tokenizer) {
    for (const JsonNode& step : list_pipeline_steps(tokenizer["post_processor"], "processors")) {
        const std::vector<JsonNode> pieces = step["single"].get_items();
        if (!pieces.empty()) return pieces.front()["SpecialToken"]["id"];
    }
    return {};
}

/// Reads one token ID or a list of IDs, and drops IDs outside the vocabulary (-1 is common).
std::vector<uint32_t> read_token_ids(const JsonNode& setting, const TokenTable& table) {
    std::vector<uint32_t> ids;
    for (const JsonNode& item : setting.is_array() ? setting.get_items() : std::vector{setting}) {
        const auto id = item.value_or<int64_t>(-1);
        if (id >= 0 && id < std::ssize(table.texts)) ids.push_back(id);
    }
    return ids;
}

void add_special_ids(const HfDirectory& directory, const JsonNode& tokenizer, const JsonNode& settings,
                     const TokenTable& table, Metadata& metadata) {
    const JsonNode token_map = read_json_file_if_present(directory.resolve_file("special_tokens_map.json"));
    const JsonNode leading_token = find_leading_token(tokenizer);
    const auto add_id = [&](const std::string& role, std::string_view gguf_role, const JsonNode& fallback) {
        const std::string setting = role + "_token";
        auto id = table.find_id(select_present({settings[setting], token_map[setting], fallback}));
        const auto ids = read_token_ids(
            select_present({directory.config[setting + "_id"], directory.get_text_config()[setting + "_id"]}), table);
        if (!id && !ids.empty()) id = ids.front();
        if (id) metadata.set(std::format("tokenizer.ggml.{}_token_id", gguf_role), *id);
        return id;
    };
    const auto bos = add_id("bos", "bos", leading_token);
    const auto eos = add_id("eos", "eos", {});
    add_id("unk", "unknown", {});
    add_id("pad", "padding", {});

    const JsonNode generation = read_json_file_if_present(directory.resolve_file("generation_config.json"));
    std::vector<uint32_t> other_eos_ids = read_token_ids(generation["eos_token_id"], table);
    std::erase(other_eos_ids, eos);
    if (!other_eos_ids.empty()) metadata.set("tokenizer.ggml.eot_token_id", other_eos_ids.front());

    // Omits the key if an LFM2 model does not specify it, as published GGUF files do. Loaders then add a BOS token.
    if (leading_token || settings["add_bos_token"] || directory.family == ModelFamily::Llama ||
        directory.family == ModelFamily::Lfm3) {
        metadata.set("tokenizer.ggml.add_bos_token",
                     settings["add_bos_token"].value_or(bos && table.find_id(leading_token) == bos));
    }
    if (const JsonNode add_eos = settings["add_eos_token"]; add_eos || directory.family == ModelFamily::Lfm3)
        metadata.set("tokenizer.ggml.add_eos_token", add_eos.value_or(false));
}

std::optional<std::string> find_chat_template(const std::filesystem::path& directory) {
    if (is_present(directory / "chat_template.jinja"))
        return read_text_file(directory / "chat_template.jinja", max_template_file_bytes);
    for (const char* file : {"chat_template.json", "tokenizer_config.json"}) {
        const JsonNode setting = read_json_file_if_present(directory / file)["chat_template"];
        if (setting.is_string()) return setting.as<std::string>();
        for (const JsonNode& entry : setting.get_items()) {
            if (entry["name"].as<std::string>() == "default") return entry["template"].as<std::string>();
        }
    }
    return std::nullopt;
}

}  // namespace

void add_tokenizer_keys(const HfDirectory& directory, int64_t vocab_size, Metadata& metadata) {
    const std::filesystem::path path = directory.resolve_file("tokenizer.json");
    if (!is_present(path))
        throw_error("{} has no tokenizer.json; copy the tokenizer files of the base model into it",
                    directory.path.string());
    if (vocab_size > max_vocab_size)
        throw_error("the embedding has {} rows, but the limit is {}", vocab_size, max_vocab_size);

    TokenTable table(path.string(), vocab_size);
    std::vector<std::string> merges;
    const auto add_token = [&](std::string_view text, const JsonNode& id) {
        if (id.is_array()) id.reject("only BPE vocabularies are supported");
        table.set_token(id.get_count(0), text, token_types::normal);
    };
    const auto add_merge = [&](std::string_view /*key*/, const JsonNode& item) { merges.push_back(parse_merge(item)); };
    const JsonNode tokenizer = read_json_file(path, {{"model.vocab", add_token}, {"model.merges", add_merge}});
    const JsonNode model = tokenizer["model"];
    if (model["type"].value_or<std::string>("BPE") != "BPE") model["type"].reject("only BPE is supported");
    if (!model["vocab"].is_object()) model["vocab"].reject("it must map tokens to ids");
    if (!list_pipeline_steps(tokenizer["normalizer"], "normalizers").empty())
        tokenizer["normalizer"].reject("normalizers are not supported");

    const JsonNode settings = read_json_file_if_present(directory.resolve_file("tokenizer_config.json"));
    for (const auto& [key, token] : settings["added_tokens_decoder"].get_members()) {
        size_t id = 0;
        if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc())
            token.reject("its key must be an id");
        table.set_added_token(id, token);
    }
    for (const JsonNode& token : tokenizer["added_tokens"].get_items())
        table.set_added_token(token["id"].get_count(0), token);

    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", identify_pre_tokenizer(tokenizer["pre_tokenizer"], directory.family));
    table.check_encoding();
    metadata.set("tokenizer.ggml.tokens", table.texts);
    metadata.set("tokenizer.ggml.token_type", table.types);
    metadata.set("tokenizer.ggml.merges", merges);
    metadata.set("tokenizer.ggml.ignore_merges", model["ignore_merges"].value_or(false));
    add_special_ids(directory, tokenizer, settings, table, metadata);
    for (const auto& location : directory.search_path) {
        if (const auto text = find_chat_template(location)) return metadata.set("tokenizer.chat_template", *text);
    }
}

}  // namespace runnel
