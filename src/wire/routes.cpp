#include "wire/routes.h"

#include <algorithm>
#include <format>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "hub/http_client.h"
#include "wire/anthropic/handlers.h"
#include "wire/llama/handlers.h"
#include "wire/ollama/handlers.h"
#include "wire/openai/handlers.h"
#include "wire/pool_handlers.h"
#include "wire/rerank/handlers.h"
#include "wire/responses/handlers.h"
#include "wire/tei/handlers.h"

namespace runnel {
namespace {

constexpr size_t max_request_fields = 1024;  // field lookup is a linear search

// llama-server uses its own error format on the OpenAI routes too, so both framings share it.
constexpr Framing openai_framing{openai::serialize_failure, "[DONE]"};
constexpr Framing llama_framing{openai::serialize_failure};
constexpr Framing prometheus_framing{openai::serialize_failure, "", "text/plain; version=0.0.4; charset=utf-8"};
constexpr Framing chat_framing{openai::serialize_chat_failure, "[DONE]"};
constexpr Framing responses_framing{.serialize_failure = responses::serialize_failure, .failure_event = std::nullopt};
constexpr Framing anthropic_framing{.serialize_failure = anthropic::serialize_failure, .failure_event = "error"};
constexpr Framing ollama_framing{.serialize_failure = ollama::serialize_failure, .stream_type = "application/x-ndjson"};
constexpr Framing tei_framing{tei::serialize_failure};
constexpr bool is_generation = true;
constexpr bool needs_api_key = true;

constexpr Route add_pool_handler(Route route, PoolHandler* handler) {
    route.pool_handler = handler;
    return route;
}

constexpr Route make_metadata_route(Route route, UnloadedHandler* handler) {
    route.unloaded_handler = handler;
    return route;
}

/// Any web page can send a GET, so each GET route has a pool_handler or an unloaded_handler and loads no model.
constexpr Route routes[] = {
    add_pool_handler({"GET", "/health", llama::handle_health, llama_framing, !is_generation, !needs_api_key},
                     pool::handle_health),
    add_pool_handler({"GET", "/v1/health", llama::handle_health, llama_framing, !is_generation, !needs_api_key},
                     pool::handle_health),
    make_metadata_route({"GET", "/metrics", llama::handle_metrics, prometheus_framing}, pool::report_metrics),
    make_metadata_route({"GET", "/metrics/plain", llama::handle_plain_metrics, prometheus_framing},
                        pool::report_plain_metrics),
    make_metadata_route({"GET", "/props", llama::handle_props, llama_framing}, pool::report_props),
    make_metadata_route({"GET", "/slots", llama::handle_slots, llama_framing}, pool::report_slots),
    make_metadata_route({"GET", "/lora-adapters", llama::handle_get_adapters, llama_framing}, pool::report_adapters),
    {.method = "POST",
     .path = "/lora-adapters",
     .handler = llama::handle_set_adapters,
     .framing = llama_framing,
     .has_array_body = true},
    add_pool_handler({"GET", "/models", openai::handle_list_models, openai_framing}, pool::handle_list_models),
    add_pool_handler({"GET", "/v1/models", openai::handle_list_models, openai_framing}, pool::handle_list_models),
    add_pool_handler({"GET", "/v1/models/", openai::handle_get_model, openai_framing}, pool::handle_get_model),
    add_pool_handler({"POST", "/models/load", nullptr, llama_framing}, pool::handle_load),
    add_pool_handler({"POST", "/models/unload", nullptr, llama_framing}, pool::handle_unload),
    {"POST", "/v1/chat/completions", openai::handle_chat_completion, chat_framing, is_generation},
    {"POST", "/chat/completions", openai::handle_chat_completion, chat_framing, is_generation},
    {"POST", "/v1/chat/completions/input_tokens", openai::handle_count_tokens, chat_framing},
    {"POST", "/chat/completions/input_tokens", openai::handle_count_tokens, chat_framing},
    {"POST", "/v1/responses", responses::handle_responses, responses_framing, is_generation},
    {"POST", "/responses", responses::handle_responses, responses_framing, is_generation},
    {"POST", "/v1/responses/input_tokens", responses::handle_count_tokens, responses_framing},
    {"POST", "/responses/input_tokens", responses::handle_count_tokens, responses_framing},
    {"POST", "/v1/messages", anthropic::handle_messages, anthropic_framing, is_generation},
    {"POST", "/v1/messages/count_tokens", anthropic::handle_count_tokens, anthropic_framing},
    {"POST", "/api/chat", ollama::handle_chat, ollama_framing, is_generation},
    {"POST", "/api/generate", ollama::handle_generate, ollama_framing, is_generation},
    add_pool_handler({"GET", "/api/version", ollama::handle_version, ollama_framing}, pool::handle_version),
    add_pool_handler({"GET", "/api/tags", ollama::handle_tags, ollama_framing}, pool::handle_tags),
    add_pool_handler({"GET", "/api/ps", ollama::handle_ps, ollama_framing}, pool::handle_ps),
    make_metadata_route({"POST", "/api/show", ollama::handle_show, ollama_framing}, pool::report_details),
    {"POST", "/v1/completions", openai::handle_completion, openai_framing, is_generation},
    {"POST", "/completion", llama::handle_completion, llama_framing, is_generation},
    {"POST", "/completions", llama::handle_completion, llama_framing, is_generation},
    {"POST", "/tokenize", llama::handle_tokenize, llama_framing},
    {"POST", "/detokenize", llama::handle_detokenize, llama_framing},
    {"POST", "/apply-template", llama::handle_apply_template, llama_framing},
    {"POST", "/v1/embeddings", openai::handle_embeddings, openai_framing},
    {"POST", "/embedding", llama::handle_embedding, llama_framing},
    {"POST", "/embeddings", llama::handle_embedding, llama_framing},
    {"POST", "/embed", tei::handle_embed, tei_framing},
    {"POST", "/api/embed", ollama::handle_embed, ollama_framing},
    {"POST", "/api/embeddings", ollama::handle_embeddings, ollama_framing},
    {"POST", "/rerank", rerank::handle_rerank, llama_framing},
    {"POST", "/reranking", rerank::handle_rerank, llama_framing},
    {"POST", "/v1/rerank", rerank::handle_rerank, llama_framing},
    {"POST", "/v1/reranking", rerank::handle_rerank, llama_framing},
    {"POST", "/v2/rerank", rerank::handle_rerank, llama_framing},
    {"POST", "/api/pull", nullptr, ollama_framing},
    {"POST", "/api/push", nullptr, ollama_framing},
    {"POST", "/api/create", nullptr, ollama_framing},
    {"POST", "/api/copy", nullptr, ollama_framing},
    {"DELETE", "/api/delete", nullptr, ollama_framing},
    {"POST", "/infill", nullptr, llama_framing},
    {"POST", "/slots/", nullptr, llama_framing},
};

Sha256 compute_cache_scope(std::string_view api_key, const JsonNode& request) {
    const JsonNode field = select_present({request["cache_salt"], request["options"].find("cache_salt")});
    const auto salt = field.value_or<std::string>("");
    return api_key.empty() && salt.empty() ? Sha256{} : Hasher().add(api_key, salt).finish();
}

/// Sets writer.cache_scope and calls `handler` with the parsed body, or with an empty node if the route has no body.
std::string parse_and_handle(const Route& route, std::string body, ResponseWriter& writer,
                             const std::function<std::string(const JsonNode&)>& handler) {
    if (!route.has_body()) return handler({});
    const size_t body_bytes = body.capacity();
    Json request = parse_json(std::exchange(body, {}), "the request body", {max_request_values});
    const std::unique_ptr<Json, void (*)(Json*)> cleanup(&request, [](Json* tree) { clear_recursively(*tree); });
    refund_memory(body_bytes);
    if (route.has_array_body) {
        const JsonNode list(&request, "the request");
        list.check_value(request.is_array(), "a JSON array");
        return handler(list);
    }
    JsonNode(&request, "the request").check_value(request.is_object(), "a JSON object");
    if (request.size() > max_request_fields) {
        throw_error("the request may have at most {} fields, not {}", max_request_fields, request.size());
    }
    const JsonNode root(&request, "");
    writer.cache_scope = compute_cache_scope(writer.api_key, root);
    return handler(root);
}

/// Reads the body's `model` field, then `name` (its old name in Ollama's /api/show), then the query parameter.
std::string read_model_name(const JsonNode& request, const ResponseWriter& writer) {
    for (const char* field : {"model", "name"}) {
        if (request.is_object() && request[field] && request[field] != "") return request[field].as<std::string>();
    }
    std::string name = writer.get_query_parameter("model");
    if (name.empty()) throw_error("model is missing: this server has several, which GET /v1/models lists");
    return name;
}

std::string handle_model_request(const Route& route, ModelPool& pool, const JsonNode& request,
                                 const ResponseWriter& writer) {
    const std::string name = read_model_name(request, writer);
    if (route.unloaded_handler != nullptr) {
        const ModelPool::ModelStatus status = pool.get_status(name);
        if (status.service) return route.handler(*status.service, request, writer);
        return route.unloaded_handler(pool, status.source);
    }
    const bool has_keep_alive = &route.framing == &ollama_framing && request["keep_alive"];
    const auto idle_timeout = has_keep_alive ? ollama::read_keep_alive(request["keep_alive"]) : std::nullopt;
    if (idle_timeout == std::chrono::nanoseconds(0)) {
        if (const std::optional<std::string> response = ollama::make_unload_response(route, request, name)) {
            pool.unload_model(name, writer.stop);
            return *response;
        }
    }
    const std::string autoload = writer.get_query_parameter("autoload");
    const std::optional<bool> should_load =
        autoload.empty() ? std::nullopt : std::optional(autoload == "true" || autoload == "1");
    const ModelPool::Lease service = pool.acquire_model(name, should_load, writer.stop);
    if (has_keep_alive) pool.set_idle_timeout(name, idle_timeout);
    return route.handler(*service, request, writer);
}

}  // namespace

std::string ResponseWriter::get_query_parameter(std::string_view name) const {
    const std::string pairs = std::format("&{}&", query);
    const size_t offset = pairs.find(std::format("&{}=", name));
    if (offset == std::string::npos) return "";
    const size_t start = offset + name.size() + 2;
    std::string value = pairs.substr(start, pairs.find('&', start) - start);
    std::ranges::replace(value, '+', ' ');
    return unescape_url(value);
}

StreamCallbacks ResponseWriter::make_callbacks(bool is_streaming, std::function<bool(OutputEvent)> on_event,
                                               std::function<void(const GenerationCounts&)> keep_alive) const {
    if (is_streaming && !on_chunk) throw_error("stream needs a callback for the chunks");
    if (!keep_alive) keep_alive = [this](const GenerationCounts& /*usage*/) { send_keep_alive(); };
    return {std::move(on_event), is_streaming && send_keep_alive ? std::move(keep_alive) : nullptr, stop,
            on_ignored_keywords, cache_scope};
}

void ResponseWriter::send_event(const Json& head, std::string_view key, const ValueWriter& write_value,
                                const Json& tail) const {
    JsonWriter out;
    out.begin_object(head, key);
    write_value(out);
    out.end_object(tail);
    on_chunk(out.take_text(), head["type"].get_ref<const std::string&>());
}

const Route* find_route(std::string_view path) {
    const auto* it = std::ranges::find_if(routes, [path](const Route& route) {
        return route.path.ends_with('/') ? path.starts_with(route.path) : path == route.path;
    });
    return it == std::end(routes) ? nullptr : it;
}

const Route* find_route(std::string_view method, std::string_view path) {
    const auto* it =
        std::ranges::find_if(routes, [&](const Route& route) { return route.method == method && route.path == path; });
    return it == std::end(routes) ? find_route(path) : it;
}

std::vector<std::string_view> list_allowed_methods(const Route& route) {
    std::vector<std::string_view> methods;
    for (const Route& other : routes) {
        if (other.path == route.path) methods.push_back(other.method);
    }
    return methods;
}

std::string handle_request(const Route& route, const Service& service, std::string body, ResponseWriter writer) {
    return parse_and_handle(route, std::move(body), writer,
                            [&](const JsonNode& request) { return route.handler(service, request, writer); });
}

std::string handle_request(const Route& route, ModelPool& pool, std::string body, ResponseWriter writer) {
    return parse_and_handle(route, std::move(body), writer, [&](const JsonNode& request) {
        if (route.pool_handler != nullptr) return route.pool_handler(pool, request, writer);
        try {
            return handle_model_request(route, pool, request, writer);
        } catch (const UnknownModel& error) {
            if (&route.framing != &ollama_framing) throw;
            throw HttpError(404, std::format("model '{}' not found", error.name));
        }
    });
}

std::string serialize_failure(const Route* route, Failure failure) {
    failure.message.resize(std::min(failure.message.size(), max_failure_message_bytes));
    return (route != nullptr ? route->framing : openai_framing).serialize_failure(failure);
}

}  // namespace runnel
