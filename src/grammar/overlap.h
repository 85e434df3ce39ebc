#pragma once

#include <map>
#include <utility>

#include "grammar/schema_node_source.h"

namespace runnel::grammar {

/// Tests whether two schema nodes accept a common value. Conservative: false positives are possible.
class OverlapFinder {
public:
    OverlapFinder(SchemaNodeSource& source, WorkBudget& budget) : source_(source), budget_(budget) {}

    /// Returns the `types` bits for which `a` and `b` may accept a common value.
    unsigned find_common_types(const SchemaNode& a, const SchemaNode& b, int depth = 0);

    bool may_be_satisfiable(const SchemaNode& node) { return find_common_types(node, node) != 0; }

private:
    bool may_overlap_nodes(const SchemaNode* a, const SchemaNode* b, int depth);
    bool may_overlap(const StringRule& a, const StringRule& b);
    bool may_overlap(const ArrayRule& a, const ArrayRule& b, int depth);
    bool may_overlap(const ObjectRule& a, const ObjectRule& b, int depth);

    SchemaNodeSource& source_;
    WorkBudget& budget_;
    std::map<std::pair<const SchemaNode*, const SchemaNode*>, bool> cache_;
};

}  // namespace runnel::grammar
