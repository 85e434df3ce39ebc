#pragma once

#include "base/json_node.h"
#include "service/failure.h"
#include "service/model_pool.h"
#include "wire/json_writer.h"

namespace runnel {

constexpr std::string_view json_content_type = "application/json; charset=utf-8";
constexpr std::string_view event_stream_type = "text/event-stream";
constexpr size_t max_request_values = size_t{1} << 21;

/// A handler's interface to the transport: sinks for streamed output, cancellation and the request URL.
struct ResponseWriter {
    /// Sends one chunk of a stream. `event` is empty in formats without event names.
    std::function<void(const std::string& chunk, std::string_view event)> on_chunk;
    JsonWriter::PartSink on_part;           ///< optional; receives the leading parts of a large non-streaming response
    std::function<void()> send_keep_alive;  ///< sends no chunk; null for a client without a timeout
    std::stop_token stop;                   ///< see StreamCallbacks
    std::function<void(const std::string&)> on_ignored_keywords;  ///< see StreamCallbacks
    std::string_view path;                                        ///< percent-encoded
    std::string_view query;                                       ///< percent-encoded, without the "?"
    std::string_view api_key;                                     ///< empty if the server has no keys
    Sha256 cache_scope{};  ///< handle_request derives it from api_key and the request's cache_salt

    /// Returns the decoded value, or an empty string if the parameter is absent.
    std::string get_query_parameter(std::string_view name) const;

    /// Sends the event head["type"]: the members of `head`, then `key` with the value from write_value, then `tail`.
    void send_event(const Json& head, std::string_view key, const ValueWriter& write_value, const Json& tail) const;

    /// keep_alive, if set, replaces send_keep_alive for clients whose timeout only chunks reset. Throws Error if
    /// is_streaming is set and on_chunk is null.
    StreamCallbacks make_callbacks(bool is_streaming, std::function<bool(OutputEvent)> on_event,
                                   std::function<void(const GenerationCounts&)> keep_alive = {}) const;
};

/// Parses a request and calls the service. Returns the unsent part of the response body, which is empty for a stream.
using Handler = std::string(const Service& service, const JsonNode& request, const ResponseWriter& writer);

using PoolHandler = std::string(ModelPool& pool, const JsonNode& request, const ResponseWriter& writer);

/// Returns the response body for an unloaded model of the pool, without loading it.
using UnloadedHandler = std::string(ModelPool& pool, const ModelSource& source);

/// A wire format's content types, stream terminator and error serialization.
struct Framing {
    std::string (*serialize_failure)(const Failure& failure);
    std::string_view last_event;  ///< if not empty, sent after the last chunk of an HTTP stream
    std::string_view content_type = json_content_type;
    std::string_view stream_type = event_stream_type;  ///< any other type sends one chunk per line
    /// The event name for an error in a stream; nullopt if the handler sends that event itself before it throws.
    std::optional<std::string_view> failure_event = "";
};

/// An API endpoint. The HTTP server and the C API use the same route table.
struct Route {
    std::string_view method;
    std::string_view path;  ///< a trailing "/" matches any suffix
    Handler* handler;       ///< null for a route of other servers that is not implemented
    const Framing& framing;
    bool is_generation = false;
    bool needs_api_key = true;
    bool has_array_body = false;
    PoolHandler* pool_handler = nullptr;          ///< replaces `handler` on a multi-model server
    UnloadedHandler* unloaded_handler = nullptr;  ///< replaces `handler` of a metadata route for an unloaded model

    bool has_body() const { return method == "POST"; }
};

/// Returns the first route that matches `path`, or null.
const Route* find_route(std::string_view path);
/// Returns the route with exactly this method and path, or else find_route(path).
const Route* find_route(std::string_view method, std::string_view path);
/// Returns the methods of all routes with the same path as `route`.
std::vector<std::string_view> list_allowed_methods(const Route& route);

/// Parses `body`, frees and refunds its memory, and calls the route's handler. Throws Error if the route has a body and
/// `body` is not a JSON object (an array, with has_array_body) within the request limits.
std::string handle_request(const Route& route, const Service& service, std::string body, ResponseWriter writer);

/// Handles the request with the route's pool_handler, or else with the model that the request names.
std::string handle_request(const Route& route, ModelPool& pool, std::string body, ResponseWriter writer);

/// Serializes `failure` in the route's error format, or in OpenAI's if `route` is null.
std::string serialize_failure(const Route* route, Failure failure);

}  // namespace runnel
