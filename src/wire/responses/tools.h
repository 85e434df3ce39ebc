#pragma once

#include <map>
#include <span>

#include "wire/declared_tools.h"

namespace runnel::responses {

/// A tool's name in the client's request.
struct ToolName {
    std::string name;
    std::string namespace_name;  ///< empty outside a namespace
    bool is_search = false;      ///< distinguishes the client's `tool_search` from a function of that name

    auto operator<=>(const ToolName&) const = default;
};

/// The name of the only argument of the function that represents a custom tool.
constexpr std::string_view custom_argument_name = "input";

/// Maps a request's tools to functions with unique, unqualified (flat) names. Ignores hosted tools.
class ToolRegistry {
public:
    struct Tool {
        ToolName client_name;
        bool is_custom = false;  ///< a custom tool takes free-form text
    };

    /// Adds the tools that `request` and its input `items` declare to `chat`, which must outlive the registry.
    ToolRegistry(const Service& service, const JsonNode& request, std::span<const JsonNode> items, ChatRequest& chat);

    /// Adds the tools of a `tool_search_output` item to `result`, and makes them callable.
    void load_search_output(const JsonNode& item, Message& result);
    /// Must be called after all input items have been added.
    void read_tool_choice(const JsonNode& choice, StructuredOutputOptions& options);

    /// Returns the flat name of the tool in a call or tool_choice, or its unchanged name if the tool is not declared.
    std::string get_flat_name(const JsonNode& reference) const;
    Tool find_tool(const std::string& flat_name) const;

private:
    DeclaredTools declared_;
    std::map<std::string, Tool> by_flat_name_;
    std::map<ToolName, std::string> flat_names_;
};

/// Throws Error for a built-in client-side tool or its item. Skipping the tool is wrong: the client expects its calls.
void reject_builtin_client_tool(const JsonNode& type);

}  // namespace runnel::responses
