#include "service/service.h"

#include <format>
#include <random>

#include <nlohmann/json.hpp>

#include "base/format.h"
#include "base/json_node.h"
#include "base/request_memory.h"
#include "base/utf8.h"
#include "chat/chat_format.h"
#include "service/generation_group.h"

namespace runnel {
namespace {

std::shared_ptr<const Json> parse_template_kwargs(const std::string& text) {
    const std::string flag = "--chat-template-kwargs";
    auto variables = std::make_shared<const Json>(text.empty() ? Json::object() : parse_json(text, flag));
    JsonNode(variables.get(), flag).check_value(variables->is_object(), "a JSON object");
    return variables;
}

std::string get_base_name(const std::filesystem::path& path) {
    const std::filesystem::path normalized = std::filesystem::absolute(path).lexically_normal();
    return (normalized.has_filename() ? normalized : normalized.parent_path()).filename().string();
}

}  // namespace

std::string get_adapter_name(const AdapterConfig& adapter) {
    const std::filesystem::path name = get_base_name(adapter.path);
    return (name.extension() == ".gguf" ? name.stem() : name).string();
}

Service::Service(ServiceOptions options)
    : options_(std::move(options)),
      template_kwargs_(parse_template_kwargs(options_.chat_template_kwargs)),
      engine_(std::make_unique<Engine>(options_.files, options_.engine)),
      name_(options_.aliases.empty() ? get_base_name(options_.files.model) : *options_.aliases.begin()),
      created_time_(std::time(nullptr)),
      chat_template_(load_chat_template(engine_->get_metadata(), get_tokenizer(), options_.chat_template)),
      constraint_compiler_(get_tokenizer(), chat_template_.get_format()),
      image_loader_(get_info().vision
                        ? std::make_unique<ImageLoader>(*get_info().vision, get_info().capabilities.has_fast_prefill,
                                                        options_.images, options_.engine.log)
                        : nullptr) {
    if (!options_.store) options_.store = std::make_shared<TextStore>(text_store_bytes);
    if (options_.log_activity && get_info().kind == TextModelKind::Generator) {
        for (const std::string& defect : chat_template_.get_defects())
            options_.engine.log("warning: the chat template " + defect + "; rewriting messages before rendering");
    }
    constraint_compiler_.compile({.response_format = get_default_format()});  // reports an invalid default at startup
}

GenerationSettings Service::make_default_settings() const {
    const SamplingOverrides& overrides = options_.sampling;
    SamplingOptions sampling = get_info().default_sampling;
    sampling.temperature = overrides.temperature.value_or(sampling.temperature);
    sampling.top_k = overrides.top_k.value_or(sampling.top_k);
    sampling.top_p = overrides.top_p.value_or(sampling.top_p);
    sampling.min_p = overrides.min_p.value_or(sampling.min_p);
    sampling.repeat_penalty = overrides.repeat_penalty.value_or(sampling.repeat_penalty);
    sampling.frequency_penalty = overrides.frequency_penalty.value_or(sampling.frequency_penalty);
    sampling.presence_penalty = overrides.presence_penalty.value_or(sampling.presence_penalty);
    sampling.repeat_last_n = overrides.repeat_last_n.value_or(sampling.repeat_last_n);
    sampling.typical_p = overrides.typical_p.value_or(sampling.typical_p);
    sampling.top_n_sigma = overrides.top_n_sigma.value_or(sampling.top_n_sigma);
    if (overrides.order) sampling.order = *overrides.order;
    sampling.dry = overrides.dry;
    sampling.xtc = overrides.xtc;
    sampling.seed = options_.seed ? *options_.seed : std::random_device()();
    return {.sampling = sampling,
            .max_tokens = options_.max_tokens,
            .ignore_eos = options_.ignore_eos,
            .cache_prompt = options_.cache_prompt};
}

ChatRequest Service::make_default_chat() const {
    const ReasoningOptions& reasoning = options_.reasoning;
    const JsonNode variables(template_kwargs_.get(), "");
    Conversation conversation{.prefill = options_.prefill_assistant,
                              .preserve_reasoning = reasoning.preserve.value_or(false),
                              .enable_reasoning = variables["enable_thinking"].value_or(reasoning.is_enabled)};
    for (const auto& item : template_kwargs_->items()) conversation.variables.emplace_back(item.key(), &item.value());
    return {.conversation = std::move(conversation),
            .output_options = {.use_tool_grammar = options_.tool_grammar, .reasoning_budget = reasoning.budget_tokens},
            .reasoning_format = reasoning.format,
            .settings = make_default_settings()};
}

std::optional<size_t> Service::find_adapter(std::string_view name) const {
    if (name == name_ || std::ranges::contains(options_.aliases, name)) return std::nullopt;
    std::optional<size_t> found;
    for (size_t index = 0; index < options_.files.adapters.size(); ++index) {
        const std::string adapter_name = get_adapter_name(options_.files.adapters[index]);
        if (name != adapter_name && name != adapter_name + ".gguf" && name != adapter_name + ":latest") continue;
        if (found) throw_error("model '{}' names adapters {} and {}; select one with lora", name, *found, index);
        found = index;
    }
    return found;
}

std::vector<TokenId> Service::encode_prompt(std::span<const PromptPart> parts, bool adds_bos) const {
    get_info().require_generator();
    return tokenize_text(*engine_, parts, adds_bos);
}

ChatPrompt Service::render_prompt(const Conversation& conversation, int min_token_limit) const {
    get_info().require_generator();
    return render_chat(*engine_, chat_template_, conversation, min_token_limit);
}

TokenPrompt Service::tokenize_prompt(const ChatPrompt& prompt, const GenerationSettings& settings,
                                     const StreamCallbacks& callbacks, int min_token_limit) const {
    const auto& images = prompt.images;
    if (!images.empty() && !image_loader_) throw Error(format_no_vision_error(images[0].image->field_name));
    const auto cache_scope = settings.cache_prompt ? std::optional(callbacks.cache_scope) : std::nullopt;
    return tokenize_chat(*engine_, prompt, chat_template_.get_format(), image_loader_.get(), cache_scope,
                         callbacks.stop, min_token_limit);
}

int Service::count_tokens(const ChatRequest& request, const StreamCallbacks& callbacks, int min_token_limit) const {
    const MemoryScope memory_scope;
    const ChatPrompt prompt = render_prompt(request.conversation, min_token_limit);
    return static_cast<int>(tokenize_prompt(prompt, request.settings, callbacks, min_token_limit).tokens.size());
}

void Service::chat(const ChatRequest& request, const StreamCallbacks& callbacks) const {
    const ChatFormat& chat_format = chat_template_.get_format();
    const Delimiters& delimiters = chat_format.get_delimiters();
    const ChatPrompt prompt = render_prompt(request.conversation);

    StructuredOutputOptions options = request.output_options;
    if (!options.response_format && options.tools.empty()) options.response_format = get_default_format();
    options.in_reasoning = prompt.in_reasoning;
    options.after_reasoning = prompt.after_reasoning;
    options.continues_prefill = prompt.continues_content;
    options.prefill = prompt.prefill;
    options.streams_calls &= request.settings.stream;
    const bool shows_reasoning = request.conversation.enable_reasoning && request.include_reasoning;
    const OutputParserOptions parser_options =
        make_parser_options(options, shows_reasoning ? request.reasoning_format : ReasoningFormat::Deepseek);
    std::vector<OutputParser> parsers;
    parsers.reserve(request.settings.choice_count);
    while (std::ssize(parsers) < request.settings.choice_count) parsers.emplace_back(chat_format, parser_options);

    const auto parse_output = [&](size_t choice_index, std::string_view output, std::optional<FinishReason> reason) {
        OutputDelta delta = parsers[choice_index].feed(output);
        if (reason) delta += parsers[choice_index].finish(reason == FinishReason::EndOfTurn);
        if (!shows_reasoning) delta.reasoning.clear();
        return delta;
    };
    run_group({.log_label = "chat",
               .settings = request.settings,
               .prompts = {tokenize_prompt(prompt, request.settings, callbacks)},
               .preserved_tokens = {delimiters.calls_start, delimiters.calls_end, delimiters.think_start,
                                    delimiters.think_end},
               .reasoning = {chat_format, options.in_reasoning, !options.continues_prefill},
               .parse_output = parse_output},
              options, callbacks);
}

void Service::complete(const CompletionRequest& request, const StreamCallbacks& callbacks) const {
    GenerationGroup group{.log_label = "completion", .settings = request.settings};
    const size_t count = request.prompts.size() * request.settings.choice_count;
    if (count > max_choices) throw_error("n times the number of prompts may be at most {}, not {}", max_choices, count);
    std::vector<std::string> pending_bytes;  // per choice: first the echoed prompt, later an incomplete UTF-8 character
    for (const std::vector<TokenId>& prompt : request.prompts) {
        group.prompts.push_back({prompt});
        const auto echoed = std::span(prompt).subspan(prompt.at(0) == get_tokenizer().get_bos() ? 1 : 0);
        pending_bytes.insert(pending_bytes.end(), request.settings.choice_count,
                             request.echo ? get_tokenizer().decode(echoed) : "");
    }
    group.parse_output = [&](size_t choice_index, std::string_view output, std::optional<FinishReason> finish_reason) {
        std::string& bytes = pending_bytes[choice_index].append(output);
        const size_t size = finish_reason ? bytes.size() : utf8::get_complete_size(bytes);
        OutputDelta delta{.content = utf8::sanitize(std::string_view(bytes).substr(0, size))};
        bytes.erase(0, size);
        return delta;
    };
    const auto format = request.response_format ? request.response_format : get_default_format();
    run_group(std::move(group), {.response_format = format, .continues_prefill = true}, callbacks);
}

std::optional<ResponseFormat> Service::get_default_format() const {
    if (options_.schema)
        return ResponseFormat{.schema = options_.schema.get(), .strict = true, .field_name = "the schema"};
    if (options_.grammar.empty()) return std::nullopt;
    return ResponseFormat{.field_name = "the grammar", .gbnf = options_.grammar};
}

void Service::run_group(GenerationGroup group, const StructuredOutputOptions& output_options,
                        const StreamCallbacks& callbacks) const {
    CompiledConstraints constraints = constraint_compiler_.compile(output_options, group.size());
    if (!constraints.ignored_keywords.empty()) {
        const std::string list = join_items(constraints.ignored_keywords, ", ");
        if (options_.log_activity || !logged_keywords_.find(list)) {
            options_.engine.log(std::format("{}: schema keywords that are not enforced: {}", group.log_label, list));
            logged_keywords_.insert(list, true, 1);
        }
        if (callbacks.on_ignored_keywords) callbacks.on_ignored_keywords(list);
    }
    group.constraints = std::move(constraints.per_sequence);
    run_generation_group(*engine_, std::move(group), callbacks, options_.engine.log, options_.log_activity);
}

}  // namespace runnel
