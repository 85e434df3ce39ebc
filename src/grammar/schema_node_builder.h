#pragma once

#include <deque>

#include "grammar/schema_graph.h"
#include "grammar/schema_node.h"

namespace runnel::grammar {

struct SchemaOptions {
    /// If true, a negation that cannot be enforced throws Error instead of being added to the ignored keywords.
    bool strict = false;

    /// If true, a schema with `properties` but no `additionalProperties` accepts other keys, which is rarely intended.
    bool allow_undeclared = false;
};

/// Returns the nodes of `graph`, root first, with `min_depth` set. They point to one another: move them, never copy.
std::deque<SchemaNode> build_schema_nodes(SchemaGraph& graph, const SchemaOptions& options, WorkBudget& budget);

}  // namespace runnel::grammar
