#include "batch/request.h"

#include <algorithm>
#include <deque>
#include <format>
#include <thread>

#include <nlohmann/json.hpp>

#include "base/request_memory.h"
#include "wire/routes.h"

namespace runnel::batch {
namespace {

constexpr int too_many_requests = 429;

/// A parsed input line. Each method throws Error if the field that it reads is invalid.
class RequestLine {
public:
    explicit RequestLine(const Line& line) {
        if (line.is_truncated) throw_error("the line is longer than the limit of {}", format_bytes(max_line_bytes));
        json_ = parse_json(line.text, "the line", {max_request_values});
    }
    ~RequestLine() { clear_recursively(json_); }
    RequestLine(const RequestLine&) = delete;
    RequestLine& operator=(const RequestLine&) = delete;

    std::string get_custom_id() const { return get_field("custom_id").as<std::string>(); }

    const Route& get_route() const {
        const JsonNode method = get_field("method");
        method.check_value(!method || method == "POST", "\"POST\"");
        const JsonNode url = get_field("url");
        const std::string target = url.value_or<std::string>("");
        const Route* const route = find_route(std::string_view(target).substr(0, target.find('?')));
        url.check_value(route != nullptr && route->has_body(), "a POST route such as \"/v1/chat/completions\"");
        if (route->handler == nullptr) throw_error("{} is not supported", route->path);
        return *route;
    }

    /// Returns the request body with streaming disabled, because Ollama's routes stream by default.
    std::string serialize_body(const Route& route) {
        const JsonNode body = get_field("body");
        body.check_value(body.is_object(), "a JSON object");
        const JsonNode stream = body["stream"];
        stream.check_value(!stream.value_or(false), "false in a batch");
        if (route.is_generation) json_["body"]["stream"] = false;
        return dump_json(*body.get_json());
    }

private:
    JsonNode get_field(std::string_view name) const {
        JsonNode(&json_, "the line").check_value(json_.is_object(), "a JSON object with custom_id, url and body");
        return JsonNode(&json_, "")[name];
    }

    Json json_;
};

LineResponse try_execute_line(const Line& line, const Service& service, const std::stop_token& stop) {
    const RequestMemory memory(stop);
    LineResponse response;
    const Route* route = nullptr;  // set after the line is validated
    try {
        std::string body;
        {
            const MemoryScope parse_scope;
            RequestLine request(line);
            response.custom_id = request.get_custom_id();
            const Route& parsed_route = request.get_route();
            body = request.serialize_body(parsed_route);
            route = &parsed_route;
        }
        charge_memory(body.capacity());
        response.body = handle_request(*route, service, std::move(body), {.stop = stop});
        response.status = 200;
    } catch (const std::exception& error) {
        const Failure failure = describe_failure(error);
        response.error = failure.message;
        if (route != nullptr || failure.status == too_many_requests) {
            response.status = failure.status;
            response.body = serialize_failure(route, failure);
        }
    }
    return response;
}

}  // namespace

std::optional<LineResponse> execute_line(const Line& line, const Service& service, const std::stop_token& stop) {
    constexpr std::chrono::milliseconds retry_delay{100};
    for (;; std::this_thread::sleep_for(retry_delay)) {
        LineResponse response = try_execute_line(line, service, stop);
        if (stop.stop_requested()) return std::nullopt;
        if (response.status != too_many_requests) return response;
    }
}

void validate_requests(const InputFile& requests, const LogSink& log) {
    std::deque<std::pair<size_t, int64_t>> id_hashes;  // custom_id hash and line number
    std::string first_error;
    for (LineReader reader(requests); const std::optional<Line> line = reader.read_next();) {
        try {
            id_hashes.emplace_back(std::hash<std::string>()(RequestLine(*line).get_custom_id()), line->number);
        } catch (const Error& error) {
            if (first_error.empty()) first_error = std::format("line {}: {}", line->number, error.what());
        }
    }
    if (id_hashes.empty() && !first_error.empty()) {
        throw_error("{} has no valid request; expected UTF-8 JSON lines with custom_id, url and body; {}",
                    requests.get_path().string(), first_error);
    }
    std::ranges::sort(id_hashes);
    const auto duplicate = std::ranges::adjacent_find(id_hashes, {}, [](const auto& entry) { return entry.first; });
    if (duplicate == id_hashes.end()) return;
    log(std::format("warning: lines {} and {} have the same custom_id; each line gets its own result",
                    duplicate[0].second, duplicate[1].second));
}

}  // namespace runnel::batch
