#include "server/http_router.h"

#include <algorithm>
#include <format>

#include "base/format.h"
#include "server/web_page.h"
#include "wire/routes.h"

namespace runnel {
namespace {

void send_chunk(HttpExchange& exchange, const Framing& framing, std::string_view chunk, std::string_view event = {}) {
    const std::string event_line = event.empty() ? "" : std::format("event: {}\n", event);
    const bool is_sse = framing.stream_type == event_stream_type;
    exchange.send_body_chunk(framing.stream_type,
                             is_sse ? std::format("{}data: {}\n\n", event_line, chunk) : std::format("{}\n", chunk));
}

/// `Models` is a Service or a ModelPool.
template <typename Models>
void serve_route(const Route& route, Models& models, HttpExchange& exchange, std::string_view api_key) {
    const RequestMemory memory(exchange.get_hangup_token());
    const auto check_connected = [hangup = exchange.get_hangup_token()] {
        if (hangup.stop_requested()) throw Disconnected();
    };
    const auto on_chunk = [&](const std::string& chunk, std::string_view event) {
        check_connected();
        send_chunk(exchange, route.framing, chunk, event);
    };
    const auto send_part = [&](const std::string& part) {
        if (route.is_generation) check_connected();  // a cancelled response must not appear complete
        exchange.send_body_chunk(route.framing.content_type, part);
    };
    const ResponseWriter writer{
        .on_chunk = on_chunk,
        .on_part = send_part,
        .send_keep_alive = [&exchange] { exchange.send_body_chunk(event_stream_type, ":\n\n"); },
        .stop = exchange.get_hangup_token(),
        .on_ignored_keywords = [&](const std::string& list) { exchange.add_header(ignored_keywords_header, list); },
        .path = exchange.get_path(),
        .query = exchange.get_query(),
        .api_key = api_key};
    const std::string body = handle_request(route, models, route.has_body() ? exchange.read_body() : "", writer);
    if (route.is_generation) check_connected();
    if (exchange.get_stream_type().empty()) return exchange.send_response(200, route.framing.content_type, body);
    if (!body.empty()) send_part(body);
    const std::string_view last_event = route.framing.last_event;
    if (body.empty() && !last_event.empty()) send_chunk(exchange, route.framing, last_event);
    exchange.end_stream();
}

void check_method(HttpExchange& exchange, const HttpRequest& request, const std::vector<std::string_view>& methods) {
    std::vector<std::string_view> allowed = methods;
    if (std::ranges::contains(methods, "GET")) allowed.emplace_back("HEAD");
    if (std::ranges::contains(allowed, request.method)) return;
    exchange.add_header("Allow", join_items(allowed, ", "));
    throw HttpError(405, std::format("the method must be {}", join_items(methods, " or ")));
}

void send_failure(HttpExchange& exchange, const Route* route, const Failure& failure) {
    const std::string body = serialize_failure(route, failure);
    if (route != nullptr && !exchange.get_stream_type().empty()) {
        const Framing& framing = route->framing;
        if (exchange.get_stream_type() != framing.stream_type) throw Disconnected();  // aborts a partial JSON body
        if (framing.failure_event) send_chunk(exchange, framing, body, *framing.failure_event);
        return exchange.end_stream();
    }
    if (failure.status == 401) exchange.add_header("WWW-Authenticate", "Bearer");
    if (failure.status == 429 || failure.status == 503) exchange.add_header("Retry-After", "1");
    exchange.send_response(failure.status, json_content_type, body);
}

}  // namespace

HttpRouter::HttpRouter(const ServerOptions& options, bool is_loopback)
    : access_(options, is_loopback), has_web_page_(options.has_web_page), log_(options.log) {}

void HttpRouter::handle_exchange(HttpExchange& exchange) const {
    const Route* route = find_route(exchange.get_path());
    Failure failure;
    try {
        const HttpRequest& request = exchange.read_head();
        route = find_route(request.method, request.path);
        return dispatch(exchange, request, route);
    } catch (const Disconnected&) {
        throw;
    } catch (const std::exception& error) {
        failure = describe_failure(error);
    }
    // Logs neither the message, which can quote the request, nor the client-supplied path.
    const std::string_view path = route != nullptr ? route->path : "unknown route";
    if (failure.status != 503) log_(std::format("{}: status {}", path, failure.status));
    send_failure(exchange, route, failure);
}

void HttpRouter::dispatch(HttpExchange& exchange, const HttpRequest& request, const Route* route) const {
    access_.check_host(request);
    for (auto& [name, value] : access_.check_origin(request)) exchange.add_header(std::move(name), std::move(value));
    if (request.method == "OPTIONS") return exchange.send_response(204, "", "");
    if (has_web_page_ && (request.path == "/" || request.path == "/index.html")) {
        check_method(exchange, request, {"GET"});
        static const std::string policy = make_content_security_policy(get_web_page());
        exchange.add_header("Content-Security-Policy", policy);
        exchange.add_header("Referrer-Policy", "same-origin");
        return exchange.send_response(200, "text/html; charset=utf-8", get_web_page());
    }

    if (route == nullptr) throw HttpError(404, "there is no such route; chat is at /v1/chat/completions");
    const std::string_view api_key = route->needs_api_key ? access_.check_api_key(request) : "";
    ModelPool* pool = pool_;
    if (route->handler == nullptr && (pool == nullptr || route->pool_handler == nullptr))
        throw HttpError(501, std::format("{} is not supported", route->path));
    if (request.method != route->method) check_method(exchange, request, list_allowed_methods(*route));
    if (pool != nullptr) return serve_route(*route, *pool, exchange, api_key);
    const Service* service = service_;
    if (service == nullptr) throw HttpError(503, "Loading model");
    serve_route(*route, *service, exchange, api_key);
}

}  // namespace runnel
