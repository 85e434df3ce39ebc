#include "wire/declared_tools.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/request_memory.h"

namespace runnel {

DeclaredTools::DeclaredTools(const Service& service, ChatRequest& chat)
    : chat_(chat), template_defers_(service.get_chat_template().get_capabilities().defers_tools) {}

void DeclaredTools::add_tool(const JsonNode& tool, const Json& overrides, bool is_deferred) {
    const std::string_view schema_key = tool["input_schema"] ? "input_schema" : "parameters";
    const Json& definition = definitions_.define_tool(tool, schema_key, overrides);
    grammar::ToolSchema schema = read_tool_schema({&definition["function"], tool.get_name()});
    schema.field_name = tool[schema_key].get_name();
    if (!is_deferred) {
        chat_.conversation.tools.push_back(&definition);
        chat_.output_options.tools.push_back(std::move(schema));
        return;
    }
    const Json* entry = template_defers_ ? &definitions_.define_tool(tool, schema_key, overrides, true) : nullptr;
    if (entry != nullptr) chat_.conversation.tools.push_back(entry);
    unloaded_.emplace(schema.name, DeferredDefinition{&definition, entry, schema});
}

void DeclaredTools::load_tool(const std::string& name, Message& result) {
    const auto tool = unloaded_.extract(name);
    if (!tool) return add_text(name + "\n", result);
    chat_.output_options.tools.push_back(tool.mapped().schema);
    if (template_defers_) return add_tool_reference(name, result);
    const std::string definition = dump_json(*tool.mapped().definition) + "\n";
    charge_memory(2 * definition.size());
    add_text(definition, result);
}

void DeclaredTools::require_tool(const std::string& name) {
    const auto tool = unloaded_.extract(name);
    if (!tool) return;
    chat_.output_options.tools.push_back(tool.mapped().schema);
    std::erase(chat_.conversation.tools, tool.mapped().template_entry);
    chat_.conversation.tools.push_back(tool.mapped().definition);
}

}  // namespace runnel
