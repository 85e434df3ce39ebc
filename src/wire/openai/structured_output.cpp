#include <ranges>

#include <nlohmann/json.hpp>

#include "wire/openai/requests.h"

namespace runnel::openai {
namespace {

/// Reads a tool result's `additional_tools`: one tool or an array, with or without the `function` wrapper. Other values
/// are left to the chat template.
void read_additional_tools(const JsonNode& message, StructuredOutputOptions& options) {
    if (message.find("role") != "tool") return;
    const JsonNode raw_json = message.find("additional_tools");
    for (const JsonNode& tool : raw_json.is_array() ? raw_json.get_items() : std::vector{raw_json}) {
        const JsonNode function = select_present({tool.find("function"), tool});
        if (function.find("name").is_string() && function["name"] != "")
            options.tools.push_back(read_tool_schema(function));
    }
}

std::string read_choice_name(const JsonNode& choice) {
    const JsonNode name = choice["function"].find("name");
    if (!name.is_string() || name == "") throw_error("{} must be a string that is not empty", name.get_name());
    return name.as<std::string>();
}

void read_tool_choice(const JsonNode& choice, StructuredOutputOptions& options) {
    if (!choice.is_object()) return read_tool_mode(choice, options);
    if (choice["type"] != "allowed_tools" || choice["function"])
        return force_tool_call(read_choice_name(choice), options);
    const JsonNode allowed = select_present({choice["allowed_tools"], choice});
    const std::vector<JsonNode> tools = require_field(allowed["tools"]).get_items();
    restrict_tools(tools | std::views::transform(read_choice_name) | std::ranges::to<std::vector>(), options);
    read_tool_mode(allowed["mode"], options);
}

}  // namespace

void read_output_options(const JsonNode& request, StructuredOutputOptions& options) {
    options.single_call = !request["parallel_tool_calls"].value_or(true);
    for (const auto& tool : request["tools"].get_items()) options.tools.push_back(read_tool_schema(tool["function"]));
    for (const JsonNode& message : request["messages"].get_items()) read_additional_tools(message, options);
    read_tool_choice(request["tool_choice"], options);
    options.response_format = read_output_format(request);
}

}  // namespace runnel::openai
