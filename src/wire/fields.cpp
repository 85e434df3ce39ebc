#include "wire/fields.h"

#include <format>
#include <set>

#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "jinja/from_json.h"
#include "jinja/printing.h"

namespace runnel {
namespace {

/// Copies at most `budget` values of `value`, truncating each string and key to 256 bytes.
Json truncate_json(const Json& value, int& budget) {
    constexpr size_t max_bytes = 256;
    const auto truncate_text = [](std::string_view text) {
        return std::string(text.substr(0, utf8::get_complete_size(text.substr(0, max_bytes))));
    };
    if (value.is_string()) return truncate_text(value.get_ref<const std::string&>());
    if (!value.is_structured()) return value;
    Json copy(value.type());
    for (auto item = value.begin(); item != value.end() && budget-- > 0; ++item) {
        (value.is_array() ? copy.emplace_back() : copy[truncate_text(item.key())]) = truncate_json(*item, budget);
    }
    return copy;
}

std::string format_error_with_value(const JsonNode& node, std::string_view expected) {
    if (!node) return std::format("{} must be {}, but is missing or null", node.get_name(), expected);
    int value_budget = 60;
    const Json prefix = truncate_json(*node.get_json(), value_budget);
    return std::format("{} must be {}, got {}", node.get_name(), expected,
                       utf8::truncate(to_json(jinja::from_json(prefix)).view(), 60));
}

void require_type(const JsonNode& node, bool is_valid, std::string_view type) {
    if (node && !is_valid) throw_error("{} must be {}, got {}", node.get_name(), type, node.get_json()->type_name());
}

}  // namespace

bool is_empty_field(const JsonNode& field) {
    return !field || field == "" || (field.is_array() && field.get_json()->empty());
}

bool is_unused_field(const JsonNode& field) {
    return is_empty_field(field) || *field.get_json() == false || *field.get_json() == 0;
}

JsonNode require_field(JsonNode field) {
    if (!field) throw_error("{} is required", field.get_name());
    return field;
}

std::vector<JsonNode> read_object_array(const JsonNode& array) {
    std::vector<JsonNode> items = JsonNode(array.get_json(), array.get_name(), format_error_with_value).get_items();
    for (const JsonNode& item : items) item.check_value(item.is_object(), "an object");
    return items;
}

std::string require_nonempty_string(const JsonNode& node) {
    node.check_value(node.is_string() && node != "", "a string that is not empty");
    return node.as<std::string>();
}

std::optional<std::string> read_optional_id(const JsonNode& node) {
    return node.is_string() ? std::optional(node.as<std::string>()) : std::nullopt;
}

bool is_strict(const JsonNode& object) {
    const JsonNode strict = object.find("strict");
    require_type(strict, strict && strict.get_json()->is_boolean(), "a boolean");
    return strict.value_or(false);
}

ResponseFormat make_schema_format(const JsonNode& schema, bool strict, std::string field) {
    require_type({schema.get_json(), field}, schema.is_object() || schema.get_json()->is_boolean(), "an object");
    return {schema.get_json(), strict, std::move(field)};
}

ResponseFormat make_json_object_format() {
    static const Json schema = {{"type", "object"}};
    return {&schema};
}

grammar::ToolSchema read_tool_schema(const JsonNode& function, std::string_view schema_key) {
    const JsonNode schema = function[schema_key];
    require_type(schema, schema.is_object(), "an object");
    return {require_nonempty_string(function["name"]), schema.get_json(), is_strict(function), schema.get_name()};
}

void restrict_tools(const std::vector<std::string>& names, StructuredOutputOptions& options) {
    options.restricts_tools = true;
    const std::set<std::string_view> allowed(names.begin(), names.end());
    std::erase_if(options.tools, [&allowed](const grammar::ToolSchema& tool) { return !allowed.contains(tool.name); });
    std::set<std::string_view> missing = allowed;
    for (const grammar::ToolSchema& tool : options.tools) missing.erase(tool.name);
    if (!missing.empty())
        throw_error(R"(tool_choice names "{}", which is not among the tools)", utf8::truncate(*missing.begin(), 200));
}

void read_tool_mode(const JsonNode& mode, StructuredOutputOptions& options) {
    if (mode == "none") options.tools.clear();
    if (!mode || mode == "auto" || mode == "none") return;
    if (mode != "required") {
        throw_error(R"({} must be "auto", "none", "required" or an object that names a function, got {})",
                    mode.get_name(), utf8::truncate(dump_json(*mode.get_json()), 200));
    }
    if (options.tools.empty()) throw_error(R"({} is "required", but there are no tools)", mode.get_name());
    options.call_required = true;
}

void force_tool_call(const std::string& name, StructuredOutputOptions& options) {
    restrict_tools({name}, options);
    options.call_required = options.single_call = true;
}

}  // namespace runnel
