#pragma once

#include <deque>
#include <functional>
#include <list>

#include "grammar/grammar.h"
#include "grammar/schema_node_builder.h"
#include "grammar/schema_reader.h"
#include "grammar/work_budget.h"

namespace runnel::grammar {

/// Compiles and owns the schema nodes of one grammar.
class SchemaNodeStore {
public:
    /// Throws Error if `read_schema` or `build_schema_nodes` does, or if `schema` exceeds the work budget.
    const SchemaNode& add_schema(const Json& schema, RootKind root_kind, const SchemaOptions& options);

    /// Succeeds even after the work budget is exhausted.
    const SchemaNode& add_keywords(Keywords keywords);

    /// The children of `node` must already have their `min_depth`.
    const SchemaNode& add_node(SchemaNode node);

    /// Adds aliases and undeclared names to `rule`, which indexes `tools`. Returns the arguments of an undeclared tool.
    const SchemaNode& add_undeclared_tools(ObjectRule& rule, std::span<const ToolSchema> tools);

    /// Compiles the parameters of `tool` and applies `adapt`. If that fails or is unsatisfiable, throws Error for a
    /// strict or invalid schema, and otherwise returns a node that accepts any object.
    const SchemaNode& add_arguments(const ToolSchema& tool, bool lenient,
                                    const std::function<const SchemaNode&(const SchemaNode&)>& adapt = std::identity());

    void spend_units(size_t units) { budget_.spend_units(units); }
    size_t get_cost() const { return budget_.get_spent_units(); }

    const IgnoredKeywords& get_ignored_keywords() const { return ignored_; }

private:
    static constexpr size_t max_schema_units = 1'000'000;
    static constexpr size_t max_request_units = 2'000'000;
    static constexpr size_t max_condition_units = 300'000;  ///< above this, a non-strict schema drops conditions

    const SchemaNode& store_nodes(std::deque<SchemaNode> nodes, const SchemaGraph& graph);

    /// Restricts pattern-defined argument names to those that every tool call syntax can write.
    const SchemaNode* restrict_to_unquoted_names(const SchemaNode* arguments);

    WorkBudget budget_{max_request_units};
    PatternCache patterns_;
    IgnoredKeywords ignored_;
    std::list<std::deque<SchemaNode>> groups_;
    std::deque<SchemaNode> assembled_;
};

}  // namespace runnel::grammar
