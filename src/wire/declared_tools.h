#pragma once

#include <map>

#include "wire/conversation_builder.h"

namespace runnel {

/// Adds tools in the format of the Responses and Messages APIs to a chat. A deferred tool is defined in the tool result
/// that loads it, which leaves the prompt's prefix unchanged, and is callable only after that result.
class DeclaredTools {
public:
    /// `chat` must outlive this object, and receives pointers into it.
    DeclaredTools(const Service& service, ChatRequest& chat);

    /// The members of `overrides` replace the members of `tool` with the same key, or are appended.
    void add_tool(const JsonNode& tool, const Json& overrides, bool is_deferred);
    /// Adds the tool's definition to `result`, or only its name if the tool is unknown or already callable.
    void load_tool(const std::string& name, Message& result);
    /// Moves a deferred tool that no result has loaded to the list of tools, for a `tool_choice` that names it.
    void require_tool(const std::string& name);

private:
    struct DeferredDefinition {
        const Json* definition;
        const Json* template_entry;  ///< with `defer_loading`; null unless the template defers tools
        grammar::ToolSchema schema;
    };

    ChatRequest& chat_;
    bool template_defers_;
    JsonStorage definitions_;
    std::map<std::string, DeferredDefinition> unloaded_;
};

}  // namespace runnel
