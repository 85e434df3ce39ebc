#include "wire/responses/tools.h"

#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "base/request_memory.h"

namespace runnel::responses {
namespace {

constexpr size_t max_namespace_bytes = 256;  // each tool in the namespace stores a copy

bool is_callable(const JsonNode& tool) {
    return tool["type"] == "function" || tool["type"] == "custom" ||
           (tool["type"] == "tool_search" && tool["execution"] == "client");
}

/// `object` is a tool definition, a tool call or a tool_choice.
ToolName read_tool_name(const JsonNode& object, std::string namespace_name) {
    if (object["type"] == "tool_search" || object["type"] == "tool_search_call")
        return {.name = "tool_search", .is_search = true};
    return {require_nonempty_string(object["name"]), std::move(namespace_name)};
}

struct ToolDeclaration {
    ToolName name;
    JsonNode tool;
    JsonNode namespace_description;  ///< set for the first tool of a namespace
    bool is_deferred = false;
};

/// Returns the callable tools of `list`, with namespaces flattened.
std::vector<ToolDeclaration> read_declarations(const JsonNode& list) {
    constexpr size_t copies_per_name = 8;  // in ToolRegistry's maps and in the output options
    std::vector<ToolDeclaration> declarations;
    for (const JsonNode& entry : read_object_array(list)) {
        const bool is_namespace = require_nonempty_string(entry["type"]) == "namespace";
        const std::string namespace_name = is_namespace ? require_nonempty_string(entry["name"]) : "";
        entry["name"].check_value(namespace_name.size() <= max_namespace_bytes,
                                  std::format("at most {} bytes", max_namespace_bytes));
        JsonNode description = is_namespace ? entry["description"] : JsonNode();
        for (const JsonNode& tool : is_namespace ? read_object_array(entry["tools"]) : std::vector{entry}) {
            reject_builtin_client_tool(tool["type"]);
            if (!is_callable(tool)) continue;
            ToolName name = read_tool_name(tool, namespace_name);
            charge_memory(copies_per_name * (sizeof name + name.name.size() + namespace_name.size()) +
                          2 * sizeof(ToolDeclaration));
            const bool is_deferred = tool["defer_loading"].value_or(entry["defer_loading"].value_or(false));
            declarations.push_back({std::move(name), tool, std::exchange(description, {}), is_deferred});
            check_tool_count(declarations.size());
        }
    }
    return declarations;
}

/// Returns each tool once, in order of first declaration. The definition in `tools` takes precedence, then the one in
/// the last item that declares the tool. A tool is deferred only if the client's tool search loads it.
std::vector<ToolDeclaration> merge_declarations(const JsonNode& tools, std::span<const JsonNode> items) {
    std::vector<ToolDeclaration> merged;
    std::map<ToolName, size_t> indices;
    size_t request_tool_count = 0;
    bool has_client_search = false;
    bool has_hosted_search = false;
    const auto merge_list = [&](const JsonNode& list, bool is_search_output) {
        for (ToolDeclaration& declaration : read_declarations(list)) {
            has_client_search |= declaration.name.is_search;
            declaration.is_deferred |= is_search_output;
            const auto [entry, is_new] = indices.try_emplace(declaration.name, merged.size());
            if (is_new) merged.push_back(declaration);
            check_tool_count(merged.size());
            ToolDeclaration& kept = merged[entry->second];
            kept.is_deferred &= declaration.is_deferred;
            if (entry->second >= request_tool_count) kept.tool = declaration.tool;
        }
        has_client_search |= is_search_output;
        for (const JsonNode& tool : list.get_items())
            has_hosted_search |= tool["type"] == "tool_search" && !is_callable(tool);
    };
    merge_list(tools, false);
    request_tool_count = merged.size();
    for (const JsonNode& item : items) {
        const bool is_search_output = item["type"] == "tool_search_output";
        if (is_search_output || item["type"] == "additional_tools") merge_list(item["tools"], is_search_output);
    }
    for (ToolDeclaration& declaration : merged) {
        declaration.is_deferred &= !has_hosted_search;
        if (declaration.is_deferred && !has_client_search)
            throw_error("{} has defer_loading, which requires a tool of type tool_search", declaration.tool.get_name());
    }
    return merged;
}

/// Converts a custom tool to a function. Its grammar is added to the description and is not enforced.
Json to_function_tool(const JsonNode& custom) {
    auto description = custom["description"].value_or<std::string>("");
    if (const JsonNode grammar = custom["format"]["definition"]) {
        description += std::format("\nThe input must match this {} grammar:\n{}",
                                   custom["format"]["syntax"].value_or<std::string>("lark"), grammar.as<std::string>());
    }
    const std::string argument(custom_argument_name);
    return {{"description", description},
            {"parameters",
             {{"type", "object"},
              {"properties", {{argument, {{"type", "string"}}}}},
              {"required", Json::array({argument})},
              {"additionalProperties", false}}}};
}

Json make_overrides(const ToolDeclaration& declaration, const std::string& flat_name) {
    const JsonNode& tool = declaration.tool;
    Json overrides = tool["type"] == "custom" ? to_function_tool(tool) : Json::object();
    overrides["name"] = flat_name;
    if (const auto shared = declaration.namespace_description.value_or<std::string>(""); !shared.empty()) {
        const auto own = overrides.value("description", tool["description"].value_or<std::string>(""));
        const std::string& namespace_name = declaration.name.namespace_name;
        overrides["description"] = std::format("{}\nAbout the {} tools: {}", own, namespace_name, shared);
    }
    return overrides;
}

}  // namespace

void reject_builtin_client_tool(const JsonNode& type) {
    const auto name = type.value_or<std::string>("");
    for (const std::string_view prefix : {"apply_patch", "computer", "local_shell", "shell"}) {
        if (name.starts_with(prefix))
            throw_error("{}: {} is not supported; declare it as a function", type.get_name(), prefix);
    }
}

ToolRegistry::ToolRegistry(const Service& service, const JsonNode& request, std::span<const JsonNode> items,
                           ChatRequest& chat)
    : declared_(service, chat) {
    const std::vector<ToolDeclaration> declarations = merge_declarations(request["tools"], items);
    std::map<std::string, int> name_counts;
    for (const ToolDeclaration& declaration : declarations) ++name_counts[declaration.name.name];
    for (const ToolDeclaration& declaration : declarations) {
        const ToolName& client_name = declaration.name;
        // Prefixes the name with its namespace only if another tool has the same name.
        std::string flat = client_name.name;
        if ((!client_name.namespace_name.empty() || client_name.is_search) && name_counts[flat] > 1) {
            flat = client_name.namespace_name + "__" + client_name.name;
            while (const int count = name_counts[flat]++) flat += std::format("_{}", count + 1);
        }
        flat_names_[client_name] = flat;
        by_flat_name_[flat] = {client_name, declaration.tool["type"] == "custom"};
        declared_.add_tool(declaration.tool, make_overrides(declaration, flat), declaration.is_deferred);
    }
    chat.output_options.single_call = !request["parallel_tool_calls"].value_or(true);
}

void ToolRegistry::load_search_output(const JsonNode& item, Message& result) {
    const std::vector<ToolDeclaration> declarations = read_declarations(item["tools"]);
    if (declarations.empty()) add_text("No tools were found.", result);
    for (const ToolDeclaration& tool : declarations) declared_.load_tool(flat_names_.at(tool.name), result);
}

void ToolRegistry::read_tool_choice(const JsonNode& choice, StructuredOutputOptions& options) {
    if (!choice.is_object()) return read_tool_mode(choice, options);
    const auto require_tool = [this](const JsonNode& tool) {
        std::string name = get_flat_name(tool);
        declared_.require_tool(name);
        return name;
    };
    const auto is_tool_reference = [this](const JsonNode& tool) {
        return is_callable(tool) || (tool["type"] == "tool_search" && flat_names_.contains(read_tool_name(tool, "")));
    };
    if (is_tool_reference(choice)) return force_tool_call(require_tool(choice), options);
    choice["type"].check_value(choice["type"] == "allowed_tools", "function, custom or allowed_tools");
    std::vector<std::string> names;
    for (const JsonNode& tool : read_object_array(require_field(choice["tools"]))) {
        if (is_tool_reference(tool)) names.push_back(require_tool(tool));
    }
    restrict_tools(names, options);
    read_tool_mode(choice["mode"], options);
}

std::string ToolRegistry::get_flat_name(const JsonNode& reference) const {
    const ToolName client_name = read_tool_name(reference, reference["namespace"].value_or<std::string>(""));
    const auto it = flat_names_.find(client_name);
    return it != flat_names_.end() ? it->second : client_name.name;
}

ToolRegistry::Tool ToolRegistry::find_tool(const std::string& flat_name) const {
    const auto it = by_flat_name_.find(flat_name);
    return it != by_flat_name_.end() ? it->second : Tool{{flat_name}};
}

}  // namespace runnel::responses
