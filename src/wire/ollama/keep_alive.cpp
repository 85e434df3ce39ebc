#include <algorithm>
#include <charconv>

#include <nlohmann/json.hpp>

#include "wire/fields.h"
#include "wire/ollama/handlers.h"

namespace runnel::ollama {
namespace {

/// Parses a duration in Go's syntax, or a number of seconds without a unit. Returns nullopt for invalid `text`.
std::optional<double> parse_duration_seconds(std::string_view text) {
    constexpr std::pair<std::string_view, double> units[] = {
        {"ns", 1e-9}, {"us", 1e-6}, {"\u00b5s", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};
    const double sign = text.starts_with('-') ? -1 : 1;
    if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
    const size_t unsigned_size = text.size();
    double seconds = 0;
    do {
        const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789."));
        double count = 0;
        const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), count);
        if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
        if (digits.size() == unsigned_size) return sign * count;
        text.remove_prefix(digits.size());
        const auto* unit = std::ranges::find_if(units, [&](const auto& pair) { return text.starts_with(pair.first); });
        if (unit == std::end(units)) return std::nullopt;
        text.remove_prefix(unit->first.size());
        seconds += count * unit->second;
    } while (!text.empty());
    return sign * seconds;
}

}  // namespace

std::optional<std::chrono::nanoseconds> read_keep_alive(const JsonNode& field) {
    constexpr double max_seconds = 1e9;  // a longer timeout could overflow a time point in nanoseconds
    std::optional<double> parsed;
    if (field.is_string()) parsed = parse_duration_seconds(field.as<std::string>());
    if (field.get_json()->is_number()) parsed = field.get_json()->get<double>();
    field.check_value(parsed.has_value(), R"(a number of seconds or a duration such as "5m")");
    const double seconds = parsed.value_or(0);
    if (seconds < 0 || seconds > max_seconds) return std::nullopt;
    return std::chrono::ceil<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
}

std::optional<std::string> make_unload_response(const Route& route, const JsonNode& request, const std::string& model) {
    for (const char* name : {"messages", "prompt", "images", "input"}) {
        if (!is_empty_field(request[name])) return std::nullopt;
    }
    if (route.handler == handle_embeddings) return dump_json({{"embedding", Json::array()}});
    if (route.handler == handle_embed) return dump_json({{"model", model}, {"embeddings", Json::array()}});
    const std::string created_at = format_rfc3339(std::time(nullptr));
    Json response = {{"model", model}, {"created_at", created_at}, {"done", true}, {"done_reason", "unload"}};
    const bool is_chat = route.handler == handle_chat;
    response[is_chat ? "message" : "response"] = is_chat ? Json{{"role", "assistant"}, {"content", ""}} : Json("");
    return dump_json(response);
}

}  // namespace runnel::ollama
