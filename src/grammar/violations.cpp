#include "grammar/violations.h"

#include <algorithm>
#include <utility>

namespace runnel::grammar {

class ViolationFinder::Search {
public:
    Search(ViolationFinder& finder, Negation negation)
        : finder_(finder), negated_(finder.graph_.schemas[negation.schema]), keyword_(negation.keyword) {}

    std::optional<std::vector<SchemaId>> run(const SchemaNode& alternative, unsigned allowed_types) {
        if (negated_.is_approximate) return std::nullopt;
        if (allowed_types & types::number) negate_number_keywords(alternative.numbers[0]);
        if (allowed_types & types::string) negate_string_keywords();
        if (allowed_types & types::array) negate_array_keywords(alternative.arrays[0]);
        if (allowed_types & types::object) negate_object_keywords(alternative.objects[0]);
        negate_combinators();
        // If only an undeclared property could violate the schema, the author is unlikely to intend the negation.
        if (is_incomplete_ || (needs_undeclared_name_ && violations_.empty())) return std::nullopt;
        return std::move(violations_);
    }

private:
    SchemaId add_schema(Keywords keywords) { return finder_.graph_.add_schema(std::move(keywords), finder_.budget_); }
    void add_violation(unsigned type_mask, Keywords violation) {
        violation.types = type_mask;
        violations_.push_back(add_schema(std::move(violation)));
    }
    SchemaId negate_schema(SchemaId schema) { return finder_.intern_negation({schema, keyword_}); }

    bool may_satisfy(const SchemaNode* node, SchemaId schema) {
        return finder_.overlaps_.may_be_satisfiable(*finder_.source_.intersect_node(node, schema));
    }

    void negate_combinators() {
        for (const SchemaId conjunct : negated_.all_of) violations_.push_back(negate_schema(conjunct));
        for (const std::vector<SchemaId>& choices : negated_.any_of) {
            Keywords fails_all;
            for (const SchemaId choice : choices) fails_all.none_of.push_back({choice, keyword_});
            add_violation(types::all, std::move(fails_all));
        }
        for (const Negation& inner : negated_.none_of) violations_.push_back(inner.schema);
    }

    void negate_number_keywords(const NumberRule& rule) {
        const auto& [lower, upper, divisors] = negated_.number;
        const bool is_constant = lower.size() == 1 && upper.size() == 1 && lower[0].value == upper[0].value;
        const bool fractions_fail = !rule.is_integer() && (negated_.types & types::fraction) == 0;
        is_incomplete_ |= !divisors.empty() || (fractions_fail && !is_constant);
        const auto negate_bound = [](NumberBound bound) {
            bound.exclusive = !bound.exclusive;
            return std::vector{bound};
        };
        for (const auto& bound : lower) add_violation(types::number, {.number = {.upper = negate_bound(bound)}});
        for (const auto& bound : upper) add_violation(types::number, {.number = {.lower = negate_bound(bound)}});
    }

    void negate_string_keywords() {
        if (negated_.min_length > 0) add_violation(types::string, {.max_length = negated_.min_length - 1});
        if (negated_.max_length != no_limit) add_violation(types::string, {.min_length = negated_.max_length + 1});
        for (const std::shared_ptr<const Dfa>& pattern : negated_.patterns) {
            add_violation(types::string,
                          {.patterns = {std::make_shared<const Dfa>(pattern->compute_complement(finder_.budget_))}});
        }
    }

    void negate_array_keywords(const ArrayRule& rule) {
        if (negated_.min_items > 0) add_violation(types::array, {.max_items = negated_.min_items - 1});
        if (negated_.max_items != no_limit) add_violation(types::array, {.min_items = negated_.max_items + 1});
        const size_t prefix_size = std::max(rule.prefix.size(), negated_.prefix_items.size());
        for (uint32_t i = 0; i <= prefix_size && i < rule.max_items; ++i) {
            const std::optional<SchemaId> item = negated_.get_item(i);
            if (!item || !may_satisfy(&rule.get_item(i), negate_schema(*item))) continue;
            // The first item after the prefix can represent all later items only if none of them can satisfy `item`.
            is_incomplete_ |= i == prefix_size && i + 1 < rule.max_items && may_satisfy(rule.items, *item);
            finder_.budget_.spend_units(i);
            std::vector<SchemaId> prefix(i, add_schema({}));
            prefix.push_back(negate_schema(*item));
            add_violation(types::array, {.prefix_items = std::move(prefix), .min_items = i + 1});
        }
    }

    void negate_object_keywords(const ObjectRule& rule) {
        const auto [min_count, max_count] = std::pair(negated_.min_properties, negated_.max_properties);
        if (min_count > 0) add_violation(types::object, {.max_properties = min_count - 1});
        if (max_count != no_limit) add_violation(types::object, {.min_properties = max_count + 1});
        for (const std::string& name : negated_.required) {
            if (const Property* declared = rule.find_declared(name); declared && declared->required) continue;
            if (!finder_.false_schema_) finder_.false_schema_ = add_schema({.types = 0});
            add_violation(types::object, {.properties = {{name, *finder_.false_schema_}}});
        }
        for (const Property& property : rule.properties) negate_property(property.name, property.value);
        for (const auto& [name, schema] : negated_.properties) {
            if (!rule.find_declared(name)) negate_property(name, rule.find_value(name));
        }
        is_incomplete_ |= negated_.property_names.has_value();
        for (const AdditionalProperties& group : rule.additional) {
            const auto can_fail = [&](SchemaId schema) { return may_satisfy(group.value, negate_schema(schema)); };
            is_incomplete_ |= (negated_.additional_properties && can_fail(*negated_.additional_properties)) ||
                              std::ranges::any_of(negated_.pattern_properties, can_fail, &PatternProperty::value);
        }
    }

    /// `value` is null if the alternative does not allow the property `name`.
    void negate_property(const std::string& name, const SchemaNode* value) {
        finder_.budget_.spend_units(1 + negated_.pattern_properties.size());
        needs_undeclared_name_ |= value == nullptr;
        SchemaSet schemas;
        if (value) negated_.append_property_schemas(name, schemas);
        for (const SchemaId schema : schemas) {
            if (!may_satisfy(value, negate_schema(schema))) continue;
            add_violation(types::object, {.properties = {{name, negate_schema(schema)}}, .required = {name}});
        }
    }

    ViolationFinder& finder_;
    const Keywords& negated_;
    std::string_view keyword_;
    std::vector<SchemaId> violations_;
    bool is_incomplete_ = false;
    bool needs_undeclared_name_ = false;
};

std::optional<std::vector<SchemaId>> ViolationFinder::find_violations(const SchemaNode& node, unsigned types,
                                                                      Negation negation) {
    return Search(*this, negation).run(node, types);
}

SchemaId ViolationFinder::intern_negation(Negation negation) {
    const auto [known, is_new] = negations_.try_emplace(negation);
    if (is_new) known->second = graph_.add_schema({.none_of = {negation}}, budget_);
    return known->second;
}

}  // namespace runnel::grammar
