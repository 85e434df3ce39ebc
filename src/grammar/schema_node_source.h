#pragma once

#include "grammar/schema_graph.h"
#include "grammar/schema_node.h"

namespace runnel::grammar {

/// Provides schema nodes during compilation. A node gets its address immediately and its rules on first use.
class SchemaNodeSource {
public:
    virtual ~SchemaNodeSource() = default;

    virtual const SchemaNode* intern_node(SchemaSet set) = 0;

    /// Returns the node for the values that satisfy both `node` and `schema`.
    virtual const SchemaNode* intersect_node(const SchemaNode* node, SchemaId schema) = 0;

    /// Builds the rules of `node`. Returns false if they are not available yet, as during a recursive expansion.
    virtual bool expand_node(const SchemaNode* node) = 0;
};

}  // namespace runnel::grammar
