#pragma once

#include <chrono>
#include <ctime>
#include <optional>

#include "wire/routes.h"

/// Handlers for Ollama's /api routes.
namespace runnel::ollama {

Handler handle_chat, handle_generate, handle_embed, handle_embeddings, handle_version, handle_tags, handle_ps,
    handle_show;

/// Returns {"error": "text"}.
std::string serialize_failure(const Failure& failure);

// These return an entry of /api/tags.
Json describe_model(const Service& service, const std::string& name);
Json describe_tagged_model(const Service& service);
Json describe_unloaded_model(const std::string& name, const ModelDescription& description);

/// Returns the response of /api/show.
std::string serialize_model_details(const ModelDescription& description, std::time_t modified_at);

Json describe_running_model(const Service& service);  ///< returns an entry of /api/ps

/// Reads seconds or a duration such as "1h30m". Returns nullopt for a negative value, which means no timeout.
std::optional<std::chrono::nanoseconds> read_keep_alive(const JsonNode& field);
/// Returns the response to a request with a keep_alive of 0, or nullopt if the request has input.
std::optional<std::string> make_unload_response(const Route& route, const JsonNode& request, const std::string& model);

/// Clients enable features by version, so this response names an Ollama release that has every feature served here.
constexpr const char* version_response = R"({"version":"0.12.11"})";

std::string format_rfc3339(std::time_t time);

}  // namespace runnel::ollama
