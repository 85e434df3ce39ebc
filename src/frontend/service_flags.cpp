#include "frontend/service_flags.h"

#include <climits>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "frontend/retrieval_flags.h"
#include "frontend/sampler_flags.h"
#include "image/tiling.h"

namespace runnel {
namespace {

constexpr size_t max_template_file_bytes = 1 << 20;
constexpr size_t max_grammar_file_bytes = 4 << 20;

/// Parses `argument` as inline JSON if it starts with "{", as llama.cpp accepts, and otherwise reads it as a file.
Json read_schema(const std::string& argument) {
    Json schema = trim(argument).starts_with('{')
                      ? parse_json(argument, "the schema")
                      : parse_json(read_text_file(argument, max_grammar_file_bytes), argument);
    if (!schema.is_object()) throw_error("expected a JSON object, got {}", schema.type_name());
    return schema;
}

/// Returns a callback that stores a number in `target`, mapping negative values (unset in llama-server) to nullopt.
template <typename Number>
auto store_unless_negative(std::optional<Number>& target) {
    return [&target](const std::string& text) {
        const auto number = parse_as<int64_t>(text);
        target = number < 0 ? std::nullopt : std::optional(static_cast<Number>(number));
    };
}

}  // namespace

ServiceFlags::ServiceFlags(Flags& flags) : model_flags_(flags) {
    declare_sampling_flags(flags);
    declare_grammar_flags(flags);
    declare_chat_flags(flags);
    declare_image_flags(flags);
}

void ServiceFlags::declare_sampling_flags(Flags& flags) {
    flags.begin_section("Sampling (defaults from the model)");
    flags
        .add_callback("-n, --predict, --n-predict N", "maximum tokens to generate (default: -1, unlimited)",
                      store_unless_negative(options_.max_tokens))
        .set_range(-2, INT_MAX)
        .set_env("LLAMA_ARG_N_PREDICT");
    declare_sampler_flags(flags, options_.sampling);
    flags.add_callback("-s, --seed N", "RNG seed (default: -1, random per request)",
                       store_unless_negative(options_.seed));
    flags.add_option("--ignore-eos", options_.ignore_eos, "ignore the EOS token and continue generating");
}

void ServiceFlags::declare_grammar_flags(Flags& flags) {
    const auto store_schema = [this](const std::string& argument) {
        options_.schema = std::make_shared<const Json>(read_schema(argument));
    };
    const auto store_grammar_file = [this](const std::string& path) {
        options_.grammar = read_text_file(path, max_grammar_file_bytes);
        if (options_.grammar.empty()) throw_error("{} is empty", path);
    };
    flags.begin_section("Structured output");
    Flag& schema = flags.add_callback("-j, -jf, --json-schema, --json-schema-file FILE",
                                      "constrain output to a JSON schema", store_schema);
    schema.reject_repeats();
    Flag& grammar = flags.add_option("--grammar GBNF", options_.grammar, "constrain output to a GBNF grammar");
    grammar.reject_repeats().exclude_flag(schema);
    flags.add_callback("--grammar-file FILE", "read --grammar from FILE", store_grammar_file)
        .reject_repeats()
        .exclude_flag(schema)
        .exclude_flag(grammar);
}

void ServiceFlags::declare_chat_flags(Flags& flags) {
    ReasoningOptions& reasoning = options_.reasoning;
    const auto store_template = [this](const std::string& source) {
        if (!source.contains("{{") && !source.contains("{%")) {
            throw_error("expected a Jinja template; built-in template names are not supported (default: the model's)");
        }
        options_.chat_template = source;
    };
    const auto store_template_file = [=](const std::string& path) {
        store_template(read_text_file(path, max_template_file_bytes));
    };
    const auto merge_kwargs = [&kwargs = options_.chat_template_kwargs](const std::string& text) {
        if (text.empty()) return;
        const Json added = parse_json(text, "the value");
        if (!added.is_object()) throw_error("expected a JSON object, got {}", added.type_name());
        Json merged = kwargs.empty() ? Json::object() : parse_json(kwargs, "the value");
        merged.update(added);
        kwargs = dump_json(merged);
    };
    const auto store_reasoning = [&reasoning](const std::string& text) {
        if (to_lower(text) != "auto") parse_value(text, reasoning.is_enabled);
    };

    flags.begin_section("Chat");
    Flag& inline_template =
        flags.add_callback("--chat-template JINJA", "Jinja chat template (default: from the model)", store_template)
            .reject_repeats()
            .set_env("LLAMA_ARG_CHAT_TEMPLATE");
    flags.add_callback("--chat-template-file FILE", "read --chat-template from FILE", store_template_file)
        .reject_repeats()
        .exclude_flag(inline_template)
        .set_env("LLAMA_ARG_CHAT_TEMPLATE_FILE");
    flags.add_callback("--chat-template-kwargs JSON", "extra chat template variables; may be repeated", merge_kwargs)
        .set_env("LLAMA_ARG_CHAT_TEMPLATE_KWARGS");
    flags.add_callback("-rea, --reasoning MODE", "enable reasoning: auto (default), on or off", store_reasoning)
        .set_choices({"auto", "on", "off", "true", "false", "1", "0", "enabled", "disabled"})
        .set_implicit_value("on")
        .set_env("LLAMA_ARG_REASONING");
    flags
        .add_callback("--reasoning-budget N", "maximum reasoning tokens (default: -1, unlimited)",
                      store_unless_negative(reasoning.budget_tokens))
        .set_range(-1, INT_MAX)
        .set_env("LLAMA_ARG_THINK_BUDGET");
    flags
        .add_option("--reasoning-preserve | --no-reasoning-preserve", reasoning.preserve,
                    "keep the reasoning of previous turns in the prompt (default: from the chat template)")
        .set_env("LLAMA_ARG_REASONING_PRESERVE");
}

void ServiceFlags::declare_image_flags(Flags& flags) {
    ImageOptions& images = options_.images;
    flags.begin_section("Images (defaults from the model)");
    flags.add_option("--image-max-tiles N", images.max_tiles, "maximum tiles per image; 1 disables tiling")
        .set_range(1, 100);
    flags.add_option("--image-min-tiles N", images.min_tiles, "minimum tiles per tiled image").set_range(1, 100);
    flags
        .add_callback("--image-max-tokens N", "maximum tokens per untiled image or thumbnail",
                      store_unless_negative(images.max_tokens))
        .set_range(-1, max_native_resolution_tokens)
        .set_env("LLAMA_ARG_IMAGE_MAX_TOKENS");
    flags
        .add_callback("--image-min-tokens N", "minimum tokens per untiled image or thumbnail",
                      store_unless_negative(images.min_tokens))
        .set_range(-1, max_native_resolution_tokens)
        .set_env("LLAMA_ARG_IMAGE_MIN_TOKENS");
    flags.add_option("--image-thumbnail | --no-image-thumbnail", images.thumbnail,
                     "append a thumbnail after the image tiles");
    const auto store_filter = [&images](const std::string& filter) { images.bicubic = filter == "bicubic"; };
    flags.add_callback("--image-resample FILTER", "image resampling filter: bilinear or bicubic", store_filter)
        .set_choices({"bilinear", "bicubic"});
}

void ServiceFlags::declare_request_flags(Flags& flags) {
    const auto store_reasoning_format = [this](const std::string& name) {
        options_.reasoning.format = find_reasoning_format(name).value_or(options_.reasoning.format);
    };
    const auto store_aliases = [this](const std::string& text) { options_.aliases.insert_range(split_list(text)); };
    const auto store_media_directory = [this](const std::string& path) {
        if (!std::filesystem::is_directory(path)) throw_error("{} is not a directory", path);
        options_.images.media_directory = path;
    };

    flags.begin_section("Requests");
    flags.add_option("--max-queue N", max_queue_, "maximum queued requests before HTTP 429 (default: 1024)")
        .set_range(1, 1e6);
    flags.add_callback("-a, --alias NAMES", "model names for the API, comma-separated", store_aliases)
        .set_env("LLAMA_ARG_ALIAS");
    flags
        .add_callback("--reasoning-format FORMAT",
                      "field for reasoning: auto or deepseek (reasoning_content; default), none (content) or "
                      "deepseek-legacy (both)",
                      store_reasoning_format)
        .set_choices({"auto", "deepseek", "none", "deepseek-legacy"})
        .set_env("LLAMA_ARG_THINK");
    flags.add_option("--tool-grammar on|off", options_.tool_grammar,
                     "constrain tool calls to their JSON schema when tool_choice is auto (default: on)");
    flags.add_option("--tool-stream | --no-tool-stream", options_.tool_stream,
                     "stream long tool calls incrementally in chat completions (default: off)");
    flags
        .add_option("--prefill-assistant | --no-prefill-assistant", options_.prefill_assistant,
                    "continue the last message if its role is assistant (default: on)")
        .set_env("LLAMA_ARG_PREFILL_ASSISTANT");
    flags.add_option("--cache-prompt | --no-cache-prompt", options_.cache_prompt, "enable prefix caching (default: on)")
        .set_env("LLAMA_ARG_CACHE_PROMPT");
    flags.add_option("--allow-remote-images", options_.images.allow_remote_urls, "allow http(s) image URLs");
    flags.add_callback("--media-path DIR", "allow file:// image URLs under DIR", store_media_directory)
        .reject_repeats();
    declare_retrieval_flags(flags, options_.retrieval, pooling_);
}

ServiceOptions ServiceFlags::resolve_options() const {
    ServiceOptions options = options_;
    options.engine = model_flags_.get_engine_options();
    options.engine.max_queue_size = max_queue_;
    options.engine.pooling = pooling_;
    options.files = model_flags_.resolve_files();
    const std::string repository = model_flags_.get_repository();
    if (options.aliases.empty() && !repository.empty()) options.aliases = {repository};
    return options;
}

}  // namespace runnel
