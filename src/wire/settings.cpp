// Implements the readers of generation settings declared in fields.h.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <format>
#include <map>
#include <random>

#include <nlohmann/json.hpp>

#include "ops/sampling/penalties.h"
#include "service/sampler_names.h"
#include "wire/fields.h"

namespace runnel {
namespace {

constexpr size_t max_stop_strings = 256;
constexpr size_t max_stop_bytes = 4096;
constexpr size_t max_sampler_names = 64;
constexpr size_t max_bias_text_bytes = 256;
constexpr double max_logit_bias = 1e9;  // bans a token as reliably as infinity, without the risk of NaN

/// An unsupported field of llama-server, OpenAI or vLLM, and the range of numbers for which it has no effect. false,
/// "" and [] are also accepted, because clients send such defaults with every request.
struct UnsupportedField {
    std::string_view name;
    double min_neutral = 0;
    double max_neutral = 0;
    bool allows_empty_object = false;
};

constexpr auto unsupported_fields = std::to_array<UnsupportedField>({
    {"adaptive_target", -HUGE_VAL, 0},
    {"allowed_token_ids"},
    {"audio"},
    {"bad_words"},
    {"best_of", 1, 1},
    {"chat_template"},
    {"custom_logit_processor"},
    {"documents"},
    {"dynatemp_range"},
    {"function_call"},
    {"functions"},
    {"generation_prompt"},
    {"grammar_lazy"},
    {"image_data"},
    {"logits_processors"},
    {"logprob_token_ids"},
    {"lora_path"},
    {"min_keep", 0, 1},
    {"min_new_tokens"},
    {"min_tokens"},
    {"mirostat"},
    {.name = "mm_processor_kwargs", .allows_empty_object = true},
    {"n_indent"},
    {"post_sampling_probs"},
    {"prompt_embeds"},
    {"reasoning_budget_end_tag"},
    {"reasoning_budget_end_tags"},
    {"reasoning_budget_message"},
    {"reasoning_budget_start_tag"},
    {"repetition_detection"},
    {"response_fields"},
    {"return_token_ids"},
    {"return_tokens_as_token_ids"},
    {"stop_regex"},
    {"stop_token_ids"},
    {"suffix"},
    {"t_max_predict_ms", -HUGE_VAL, 0},
    {"tfs_z", 1, 1},
    {"top_a"},
    {"truncate_prompt_tokens"},
    {"use_beam_search"},
    {.name = "vllm_xargs", .allows_empty_object = true},
    {"web_search_options"},
});

bool is_neutral(const Json& value, const UnsupportedField& field) {
    if (value.is_number()) return value >= field.min_neutral && value <= field.max_neutral;
    if (value.is_string()) return value.get_ref<const std::string&>().empty();
    return value == false || (value.empty() && (value.is_array() || field.allows_empty_object));
}

void reject_unsupported_fields(const JsonNode& request) {
    for (const UnsupportedField& field : unsupported_fields) {
        const Json* value = request[field.name].get_json();
        if (value != nullptr && !is_neutral(*value, field)) {
            throw_error("{} is not supported, and ignoring it would change the result", field.name);
        }
    }
    const Json* modalities = request["modalities"].get_json();
    if (modalities != nullptr && *modalities != Json::array({"text"})) {
        throw_error(R"(modalities other than ["text"] are not supported)");
    }
}

/// `key` is a token ID, a token ID in a string, or text, in which case the bias applies to all of its tokens.
std::vector<TokenId> read_biased_tokens(const Service& service, const Json& key) {
    constexpr const char* field = "a token in logit_bias";
    if (!key.is_string()) return {read_token(service, key, field)};
    const auto& text = key.get_ref<const std::string&>();
    JsonNode(&key, field).check_value(text.size() <= max_bias_text_bytes, "an id or a short text");
    double id = 0;
    const char* end = text.data() + text.size();
    const bool is_id = !text.empty() && text.find_first_not_of("0123456789", text[0] == '-') == std::string::npos &&
                       std::from_chars(text.data(), end, id).ptr == end;
    return is_id ? std::vector{read_token(service, id, field)} : service.get_tokenizer().encode(text);
}

std::vector<std::pair<TokenId, float>> read_logit_bias(const Service& service, const JsonNode& field) {
    constexpr std::string_view expected = "an object or an array of [token, bias] pairs";
    const Json& entries = *field.get_json();
    field.check_value(entries.is_structured(), expected);
    const size_t max_entries = std::max(service.get_info().vocab_size, 4096);
    if (entries.size() > max_entries)
        throw_error("logit_bias may have at most {} entries, not {}", max_entries, entries.size());

    std::map<TokenId, float> sums;
    for (auto entry = entries.begin(); entry != entries.end(); ++entry) {
        if (entries.is_array() && !(entry->is_array() && entry->size() == 2))
            throw_error("logit_bias must be {}", expected);
        const Json& bias = entries.is_array() ? entry->back() : *entry;
        JsonNode(&bias, "a bias in logit_bias").check_value(bias.is_number() || bias == false, "a number or false");
        const double value = bias.is_number() ? bias.get<double>() : -max_logit_bias;
        const Json key = entries.is_array() ? entry->front() : Json(entry.key());
        for (const TokenId token : read_biased_tokens(service, key)) {
            sums[token] = std::clamp(sums[token] + value, -max_logit_bias, max_logit_bias);
        }
    }
    return {sums.begin(), sums.end()};
}

uint64_t read_seed(const JsonNode& field) {
    const Json& seed = *field.get_json();
    if (seed.is_number() && seed.get<double>() == -1) return std::random_device()();
    constexpr int64_t max_safe_integer = int64_t{1} << 53;
    return seed.is_number_integer() ? seed.get<uint64_t>() : field.get_integer(-max_safe_integer, max_safe_integer);
}

float read_sampler_strength(const JsonNode& field, float fallback, double min, double max) {
    return is_empty_field(field) || *field.get_json() == false ? fallback : field.get_number_or(fallback, min, max);
}

std::vector<std::string> read_dry_breakers(const JsonNode& field) {
    field.check_value(field.is_array() && field.get_json()->size() <= DryOptions::max_breakers,
                      std::format("an array of at most {} strings", DryOptions::max_breakers));
    constexpr size_t max_bytes = DryOptions::max_breaker_bytes;
    std::vector<std::string> breakers;
    for (const JsonNode& item : field.get_items()) {
        item.check_value(item.is_string() && item.get_json()->get_ref<const std::string&>().size() <= max_bytes,
                         std::format("a string of at most {} bytes", max_bytes));
        breakers.push_back(item.as<std::string>());
    }
    check_dry_breakers(breakers);
    return breakers;
}

void read_dry(const JsonNode& request, DryOptions& dry) {
    if (const float base = request["dry_base"].get_number_or(dry.base, 0, 100); base >= 1) dry.base = base;
    dry.allowed_length = request["dry_allowed_length"].get_integer_or(dry.allowed_length, 0, DryOptions::max_length);
    dry.last_n = request["dry_penalty_last_n"].get_integer_or(dry.last_n, -1);
    if (const JsonNode breakers = request["dry_sequence_breakers"]) dry.breakers = read_dry_breakers(breakers);
}

SamplerOrder read_sampler_order(const JsonNode& field) {
    if (field.is_string()) return parse_sampler_letters(field.get_json()->get_ref<const std::string&>());
    field.check_value(field.is_array() && field.get_json()->size() <= max_sampler_names,
                      std::format("an array of at most {} names, or a string of their letters", max_sampler_names));
    SamplerOrder order;
    for (const JsonNode& name : field.get_items()) add_sampler_by_name(name.as<std::string>(), order);
    return order;
}

/// Reads the samplers that llama-server adds to OpenAI's, and their order.
void read_extra_samplers(const JsonNode& request, SamplingOptions& sampling) {
    constexpr double unbounded = 1e9;
    sampling.typical_p = read_sampler_strength(request["typical_p"], sampling.typical_p, 0, unbounded);
    sampling.top_n_sigma = read_sampler_strength(request["top_n_sigma"], sampling.top_n_sigma, -unbounded, unbounded);
    // A disabled sampler's parameters are not validated, because clients send them in other servers' formats.
    XtcOptions& xtc = sampling.xtc;
    xtc.probability = read_sampler_strength(request["xtc_probability"], xtc.probability, 0, 1);
    if (xtc.probability > 0) xtc.threshold = request["xtc_threshold"].get_number_or(xtc.threshold, 0, 1);
    sampling.dry.multiplier = read_sampler_strength(request["dry_multiplier"], sampling.dry.multiplier, 0, 100);
    if (sampling.dry.multiplier > 0) read_dry(request, sampling.dry);
    if (const JsonNode order = request["samplers"]) sampling.order = read_sampler_order(order);
}

void read_sampling(const Service& service, const JsonNode& request, SamplingOptions& sampling) {
    sampling.temperature = request["temperature"].get_number_or(sampling.temperature, 0, 100);
    sampling.top_k = request["top_k"].get_integer_or(sampling.top_k, -1);
    sampling.top_p = request["top_p"].get_number_or(sampling.top_p, 0, 1);
    sampling.min_p = request["min_p"].get_number_or(sampling.min_p, 0, 1);
    for (const char* name : {"repetition_penalty", "repeat_penalty"}) {
        sampling.repeat_penalty = request[name].get_number_or(sampling.repeat_penalty, 0.01, 100);
    }
    sampling.frequency_penalty = request["frequency_penalty"].get_number_or(sampling.frequency_penalty, -100, 100);
    sampling.presence_penalty = request["presence_penalty"].get_number_or(sampling.presence_penalty, -100, 100);
    sampling.repeat_last_n = request["repeat_last_n"].get_integer_or(sampling.repeat_last_n, -1);
    read_extra_samplers(request, sampling);
    if (const JsonNode bias = request["logit_bias"]) sampling.logit_bias = read_logit_bias(service, bias);
    if (const JsonNode seed = request["seed"]) sampling.seed = read_seed(seed);
}

std::vector<std::string> read_strings(const JsonNode& field) {
    field.check_value(field.is_string() || field.is_array(), "a string or an array of strings");
    const Json& entries = *field.get_json();
    if (entries.size() > max_stop_strings)
        throw_error("{} may have at most {} strings, not {}", field.get_name(), max_stop_strings, entries.size());
    std::vector<std::string> strings;
    for (const Json& entry : entries) {  // iterating a JSON string yields the string itself
        const bool is_valid = entry.is_string() && entry.get_ref<const std::string&>().size() <= max_stop_bytes;
        JsonNode(&entry, "an entry of " + field.get_name())
            .check_value(is_valid, std::format("a string of at most {} bytes", max_stop_bytes));
        strings.push_back(entry.get<std::string>());
    }
    return strings;
}

/// If `model` names a LoRA adapter, enables that adapter alone: at its configured scale, or at 1 if that is 0.
void select_named_adapter(const Service& service, const JsonNode& model, GenerationSettings& settings) {
    if (!model.is_string()) return;
    const std::vector<AdapterConfig>& adapters = service.get_options().files.adapters;
    if (const std::optional<size_t> index = service.find_adapter(model.as<std::string>())) {
        settings.adapter_scales.assign(adapters.size(), 0);
        settings.adapter_scales[*index] = adapters[*index].scale != 0 ? adapters[*index].scale : 1;
    }
}

}  // namespace

std::vector<float> read_adapter_scales(const Service& service, const JsonNode& list) {
    std::vector<float> scales(service.get_options().files.adapters.size());
    for (const JsonNode& entry : read_object_array(list)) {
        if (scales.empty()) throw_error("{} names an adapter, but none was loaded (--lora)", entry.get_name());
        const int64_t id = require_field(entry["id"]).get_integer(0, std::ssize(scales) - 1);
        scales[id] = entry["scale"].get_number_or(0, -max_adapter_scale, max_adapter_scale);
    }
    return scales;
}

void read_settings(const Service& service, const JsonNode& request, GenerationSettings& settings) {
    service.get_info().require_generator();
    reject_unsupported_fields(request);
    read_sampling(service, request, settings.sampling);
    for (const char* name : {"max_output_tokens", "max_tokens", "max_completion_tokens", "n_predict"}) {
        if (const int limit = request[name].get_integer_or(-1, -1); limit >= 0) settings.max_tokens = limit;
    }
    for (const char* name : {"n", "n_cmpl"})
        settings.choice_count = request[name].get_integer_or(settings.choice_count, 1, max_choices);
    for (const char* name : {"stop", "stop_sequences"}) {
        if (request[name]) settings.stop_strings.append_range(read_strings(request[name]));
    }
    settings.ignore_eos = request["ignore_eos"].value_or(settings.ignore_eos);
    for (const char* name : {"no_stop_trim", "include_stop_str_in_output"})
        settings.include_stop_string = request[name].value_or(settings.include_stop_string);
    settings.skip_special_tokens = request["skip_special_tokens"].value_or(settings.skip_special_tokens);
    if (const JsonNode tokens = request["preserved_tokens"]) settings.preserved_tokens = read_strings(tokens);
    settings.cache_prompt &= request["cache_prompt"].value_or(true);
    select_named_adapter(service, request["model"], settings);
    if (const JsonNode lora = request["lora"]; lora && !is_neutral(*lora.get_json(), {}))
        settings.adapter_scales = read_adapter_scales(service, lora);
    settings.stream = request["stream"].value_or(settings.stream);
}

ChatRequest read_single_choice_chat(const Service& service, const JsonNode& request, const JsonNode& options) {
    ChatRequest chat = service.make_default_chat();
    read_settings(service, request, chat.settings);
    read_settings(service, options, chat.settings);
    if (chat.settings.choice_count != 1) throw_error("n must be 1 on this route, not {}", chat.settings.choice_count);
    chat.reasoning_format = ReasoningFormat::Deepseek;
    return chat;
}

TokenId read_token(const Service& service, const Json& value, const char* field) {
    return static_cast<TokenId>(JsonNode(&value, field).get_integer(0, service.get_info().vocab_size - 1));
}

}  // namespace runnel
