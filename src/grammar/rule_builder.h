#pragma once

#include "grammar/schema_node_source.h"

namespace runnel::grammar {

/// Merges the keywords of a conjunction of schemas into at most one rule per JSON type.
class RuleBuilder {
public:
    using Conjuncts = std::vector<const Keywords*>;

    /// See SchemaOptions for `allow_undeclared`.
    RuleBuilder(SchemaNodeSource& source, bool allow_undeclared, WorkBudget& budget)
        : source_(source), allow_undeclared_(allow_undeclared), budget_(budget) {}

    /// Ignores `all_of`, `any_of` and `none_of`, which the caller has already expanded.
    SchemaNode build_node(const Conjuncts& conjuncts, unsigned allowed_types);

private:
    /// An equivalence class of property names: all of them match the same `patternProperties`.
    struct NameClass {
        std::optional<Dfa> names;  ///< nullopt accepts any name
        std::set<const PatternProperty*> matches;
    };

    static void add_number(const Conjuncts& conjuncts, bool integer, SchemaNode& node);
    void add_string(const Conjuncts& conjuncts, SchemaNode& node);
    ArrayRule build_array_rule(const Conjuncts& conjuncts);
    ObjectRule build_object_rule(const Conjuncts& conjuncts);
    std::optional<Dfa> build_name_dfa(const Conjuncts& conjuncts);
    std::vector<NameClass> classify_names(const Conjuncts& conjuncts, std::optional<Dfa> allowed);
    void add_additional(const Conjuncts& conjuncts, NameClass group, bool allow_unmatched, ObjectRule& rule);

    SchemaNodeSource& source_;
    bool allow_undeclared_;
    WorkBudget& budget_;
};

}  // namespace runnel::grammar
