#pragma once

#include <map>
#include <optional>

#include "grammar/overlap.h"

namespace runnel::grammar {

/// Rewrites a negated schema as a disjunction of positive schemas, by De Morgan's laws: a value violates a schema if it
/// is too long, or omits a required property, or has a property that violates its subschema, and so on.
class ViolationFinder {
public:
    ViolationFinder(SchemaGraph& graph, SchemaNodeSource& source, OverlapFinder& overlaps, WorkBudget& budget)
        : graph_(graph), source_(source), overlaps_(overlaps), budget_(budget) {}

    /// Returns one schema for each way in which a value of `node` and of one of `types` can violate the negated
    /// schema. Both must accept `types`. Returns nullopt if Keywords cannot express one, such as "some item is null".
    std::optional<std::vector<SchemaId>> find_violations(const SchemaNode& node, unsigned types, Negation negation);

private:
    class Search;

    /// Returns the one schema for `negation`. Interning terminates the expansion of recursive schemas.
    SchemaId intern_negation(Negation negation);

    SchemaGraph& graph_;
    SchemaNodeSource& source_;
    OverlapFinder& overlaps_;
    WorkBudget& budget_;
    std::map<Negation, SchemaId> negations_;
    std::optional<SchemaId> false_schema_;
};

}  // namespace runnel::grammar
