#include "grammar/schema_document.h"

#include <algorithm>
#include <array>
#include <string_view>

#include <nlohmann/json.hpp>

namespace runnel::grammar {
namespace {

/// Returns the payload if `document` has exactly one and otherwise only envelope metadata, and null otherwise.
const Json* find_envelope_payload(const Json& document) {
    constexpr std::array<std::string_view, 4> payload_keys = {"schema", "json_schema", "response_format", "format"};
    constexpr std::array<std::string_view, 5> metadata_keys = {"name", "description", "strict", "title", "$schema"};
    if (!document.is_object()) return nullptr;
    const Json* payload = nullptr;
    for (const auto& [key, value] : document.get_ref<const Json::object_t&>()) {
        const bool is_format_type = key == "type" && (value == "json_schema" || value == "json_object");
        if (is_format_type || std::ranges::contains(metadata_keys, key)) continue;
        if (payload || !value.is_object() || !std::ranges::contains(payload_keys, key)) return nullptr;
        payload = &value;
    }
    return payload;
}

}  // namespace

SchemaDocument unwrap_schema(const Json& document, bool strict) {
    const Json* payload = find_envelope_payload(document);
    if (!payload) return {&document, strict};
    return unwrap_schema(*payload, strict || (document.contains("strict") && document["strict"] == true));
}

}  // namespace runnel::grammar
