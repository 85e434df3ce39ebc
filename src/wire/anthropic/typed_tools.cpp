#include "wire/anthropic/typed_tools.h"

#include <algorithm>

#include <nlohmann/json.hpp>

namespace runnel::anthropic {
namespace {

constexpr std::string_view bash_definition = R"({
"description": "Runs a command in a bash shell whose state persists between calls, or restarts the shell.",
"parameters": {"type": "object", "properties": {"command": {"type": "string"}, "restart": {"type": "boolean"}}}})";

constexpr std::string_view editor_definition = R"({
"description": "Reads and edits files. view shows a directory, or a file's lines in view_range. create writes file_text. str_replace replaces the only occurrence of old_str with new_str. insert adds insert_text after line insert_line.",
"parameters": {"type": "object", "properties": {
    "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
    "path": {"type": "string"},
    "view_range": {"type": "array", "items": {"type": "integer"}},
    "file_text": {"type": "string"},
    "old_str": {"type": "string"},
    "new_str": {"type": "string"},
    "insert_line": {"type": "integer"},
    "insert_text": {"type": "string"}},
    "required": ["command", "path"]}})";

/// `version` is the date in the tool's type.
Json describe_editor(std::string_view version) {
    Json editor = Json::parse(editor_definition);
    Json& properties = editor["parameters"]["properties"];
    auto& description = editor["description"].get_ref<std::string&>();
    if (version < "20250728") {
        properties.erase("insert_text");
        constexpr std::string_view parameter = "insert_text";
        description.replace(description.find(parameter), parameter.size(), "new_str");
    }
    if (version < "20250429") {
        properties["command"]["enum"].push_back("undo_edit");
        description += " undo_edit reverts the last edit of a file.";
    }
    return editor;
}

Json describe_memory() {
    Json memory = Json::parse(editor_definition);
    Json& properties = memory["parameters"]["properties"];
    for (const char* command : {"delete", "rename"}) properties["command"]["enum"].push_back(command);
    for (const char* name : {"old_path", "new_path"}) properties[name] = {{"type", "string"}};
    memory["parameters"]["required"] = Json::array({"command"});
    memory["description"].get_ref<std::string&>() +=
        " delete removes path. rename moves old_path to new_path. The files are your memory across conversations, "
        "under /memories: view that directory before starting a task.";
    return memory;
}

/// Returns an empty string for a tool that has its own schema.
std::string read_builtin_type(const JsonNode& tool) {
    return tool["input_schema"] || tool["type"] == "custom" ? "" : tool["type"].value_or<std::string>("");
}

}  // namespace

bool is_server_tool(const JsonNode& tool) {
    constexpr std::string_view prefixes[] = {"advisor",          "code_execution", "mcp_toolset",
                                             "tool_search_tool", "web_fetch",      "web_search"};
    const std::string type = read_builtin_type(tool);
    return std::ranges::any_of(prefixes, [&type](std::string_view prefix) { return type.starts_with(prefix); });
}

Json describe_client_tool(const JsonNode& tool) {
    const std::string type = read_builtin_type(tool);
    if (type.empty()) return Json::object();
    const std::string_view family = std::string_view(type).substr(0, type.rfind('_'));
    if (family == "bash") return Json::parse(bash_definition);
    if (family == "memory") return describe_memory();
    tool["type"].check_value(family == "text_editor",
                             "custom, or a version of bash, text_editor, memory or a server tool");
    return describe_editor(type.substr(type.rfind('_') + 1));
}

}  // namespace runnel::anthropic
