#include "grammar/schema_node_store.h"

#include <nlohmann/json.hpp>

#include "grammar/regex.h"
#include "grammar/schema_document.h"
#include "grammar/tool_names.h"

namespace runnel::grammar {

const SchemaNode& SchemaNodeStore::add_schema(const Json& schema, RootKind root_kind, const SchemaOptions& options) {
    WorkBudget budget(max_schema_units, &budget_);
    const Enforcement enforcement = options.strict ? Enforcement::Strict : Enforcement::Relaxed;
    SchemaGraph graph = read_schema(schema, root_kind, enforcement, patterns_, budget);
    if (options.strict || !graph.has_conditions) return store_nodes(build_schema_nodes(graph, options, budget), graph);
    try {
        WorkBudget condition_budget(max_condition_units, &budget);
        std::deque<SchemaNode> nodes = build_schema_nodes(graph, options, condition_budget);
        if (is_satisfiable(nodes.front())) return store_nodes(std::move(nodes), graph);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): too complex; retried below without conditions
    }
    WorkBudget retry_budget(max_schema_units, &budget_);
    graph = read_schema(schema, root_kind, Enforcement::NoConditions, patterns_, retry_budget);
    return store_nodes(build_schema_nodes(graph, options, retry_budget), graph);
}

const SchemaNode& SchemaNodeStore::store_nodes(std::deque<SchemaNode> nodes, const SchemaGraph& graph) {
    ignored_.insert(graph.ignored_keywords.begin(), graph.ignored_keywords.end());
    return groups_.emplace_back(std::move(nodes)).front();
}

const SchemaNode& SchemaNodeStore::add_keywords(Keywords keywords) {
    WorkBudget budget(max_schema_units);
    SchemaGraph graph{{std::move(keywords)}};
    return groups_.emplace_back(build_schema_nodes(graph, {}, budget)).front();
}

const SchemaNode& SchemaNodeStore::add_node(SchemaNode node) {
    node.min_depth = unsatisfiable_depth;
    update_min_depth(node);
    return assembled_.emplace_back(std::move(node));
}

const SchemaNode& SchemaNodeStore::add_undeclared_tools(ObjectRule& rule, std::span<const ToolSchema> tools) {
    const SchemaNode& arguments = add_keywords({.types = types::object});
    rule.additional.push_back({.value = &arguments, .name_count = NameSet::max_count});
    const std::vector<std::string> aliased_names = find_unique_folded_names(tools);
    for (uint32_t index = 0; index < rule.properties.size(); ++index) {
        const std::string folded_name = fold_tool_name(rule.properties[index].name);
        if (!is_satisfiable(*rule.properties[index].value)) continue;
        if (std::ranges::binary_search(aliased_names, folded_name)) rule.aliases[hash_key(folded_name)] = index;
    }
    return arguments;
}

const SchemaNode& SchemaNodeStore::add_arguments(const ToolSchema& tool, bool lenient,
                                                 const std::function<const SchemaNode&(const SchemaNode&)>& adapt) {
    constexpr int json_call_levels = 2;  // [{"arguments": ...}]
    if (!tool.parameters) return add_keywords({.types = types::object, .max_properties = 0});
    const auto [schema, strict] = unwrap_schema(*tool.parameters, tool.strict);
    try {
        const SchemaNode& compiled = add_schema(*schema, RootKind::Arguments, {strict, lenient && !strict});
        const SchemaNode& node = adapt(*restrict_to_unquoted_names(&compiled));
        if (node.min_depth > max_nesting - json_call_levels)
            throw_error("no object satisfies it: {}", explain_unsatisfiable(node));
        return node;
    } catch (const Error& error) {
        if (strict || dynamic_cast<const InvalidSchemaError*>(&error))
            throw_error("{}: {}", tool.field_name, error.what());
        ignored_.insert(all_keywords);
        return add_keywords({.types = types::object});
    }
}

const SchemaNode* SchemaNodeStore::restrict_to_unquoted_names(const SchemaNode* arguments) {
    const auto has_patterns = [](const auto& rule) { return !rule.additional.empty() && rule.additional[0].names; };
    if (std::ranges::none_of(arguments->objects, has_patterns)) return arguments;
    const Dfa unquoted = compile_regex(R"(^[\w.$@-]+$)", budget_);
    SchemaNode node = *arguments;
    for (ObjectRule& rule : node.objects) {
        if (!has_patterns(rule)) continue;
        for (AdditionalProperties& group : rule.additional) {
            group.names = std::make_shared<const NameSet>(group.names->dfa.intersect_with(unquoted, budget_));
        }
        index_properties(rule);
    }
    return &add_node(std::move(node));
}

}  // namespace runnel::grammar
