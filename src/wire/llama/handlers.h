#pragma once

#include "wire/routes.h"

/// Handlers for llama-server's native routes. Most request fields are the same as OpenAI's.
namespace runnel::llama {

Handler handle_completion, handle_embedding, handle_tokenize, handle_detokenize, handle_apply_template, handle_health,
    handle_props, handle_slots, handle_metrics, handle_plain_metrics;
Handler handle_get_adapters, handle_set_adapters;

/// Returns `stats` in Prometheus's text format.
std::string format_metrics(const EngineStats& stats);
/// Replaces the colons of format_metrics with underscores: Prometheus accepts colons in names, but its linter does not.
std::string format_plain_metrics(const EngineStats& stats);

constexpr const char* health_response = R"({"status":"ok"})";

}  // namespace runnel::llama
