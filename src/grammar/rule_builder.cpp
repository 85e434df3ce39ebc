#include "grammar/rule_builder.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace runnel::grammar {
namespace {

Dfa to_dfa(const StringRule& rule, WorkBudget& budget) {
    Dfa dfa = rule.dfa ? *rule.dfa : Dfa::from_min_length(rule.min_length, budget);
    if (rule.max_length == no_limit) return dfa;
    return dfa.intersect_with(Dfa::from_min_length(rule.max_length + 1, budget).compute_complement(budget), budget);
}

}  // namespace

SchemaNode RuleBuilder::build_node(const Conjuncts& conjuncts, unsigned allowed_types) {
    budget_.spend_units(8);
    SchemaNode node{.accepts_null = (allowed_types & types::null) != 0,
                    .accepts_true = (allowed_types & types::true_value) != 0,
                    .accepts_false = (allowed_types & types::false_value) != 0};
    if (allowed_types & types::integer) add_number(conjuncts, (allowed_types & types::fraction) == 0, node);
    if (allowed_types & types::string) add_string(conjuncts, node);
    if (allowed_types & types::array) node.arrays.push_back(build_array_rule(conjuncts));
    if (allowed_types & types::object) node.objects.push_back(build_object_rule(conjuncts));
    return node;
}

void RuleBuilder::add_number(const Conjuncts& conjuncts, bool integer, SchemaNode& node) {
    NumberLimits limits;
    for (const Keywords* keywords : conjuncts) {
        const auto& [lower, upper, divisors] = keywords->number;
        limits.lower.append_range(lower);
        limits.upper.append_range(upper);
        limits.divisors.append_range(divisors);
    }
    if (std::optional<NumberRule> rule = NumberRule::from_limits(limits, integer)) node.numbers.push_back(*rule);
}

void RuleBuilder::add_string(const Conjuncts& conjuncts, SchemaNode& node) {
    StringRule rule;
    for (const Keywords* keywords : conjuncts) {
        rule.min_length = std::max(rule.min_length, keywords->min_length);
        rule.max_length = std::min(rule.max_length, keywords->max_length);
        for (const std::shared_ptr<const Dfa>& pattern : keywords->patterns) {
            rule.dfa = rule.dfa ? std::make_shared<const Dfa>(rule.dfa->intersect_with(*pattern, budget_)) : pattern;
        }
    }
    if (rule.min_length > rule.max_length) return;
    if (rule.dfa && (*rule.dfa)[0].distance < rule.min_length) {
        const Dfa long_enough = Dfa::from_min_length(rule.min_length, budget_);
        rule.dfa = std::make_shared<const Dfa>(rule.dfa->intersect_with(long_enough, budget_));
    }
    if (rule.dfa && (rule.dfa->empty() || (*rule.dfa)[0].distance > rule.max_length)) return;
    node.strings.push_back(std::move(rule));
}

ArrayRule RuleBuilder::build_array_rule(const Conjuncts& conjuncts) {
    ArrayRule rule;
    size_t prefix_size = 0;
    for (const Keywords* keywords : conjuncts) {
        rule.min_items = std::max(rule.min_items, keywords->min_items);
        rule.max_items = std::min(rule.max_items, keywords->max_items);
        prefix_size = std::max(prefix_size, keywords->prefix_items.size());
    }
    const auto intern_item = [&](size_t index) {
        budget_.spend_units(conjuncts.size());
        SchemaSet set;
        for (const Keywords* keywords : conjuncts) {
            if (const std::optional<SchemaId> id = keywords->get_item(index)) set.push_back(*id);
        }
        return source_.intern_node(std::move(set));
    };
    for (size_t i = 0; i < prefix_size; ++i) rule.prefix.push_back(intern_item(i));
    rule.items = intern_item(prefix_size);
    return rule;
}

ObjectRule RuleBuilder::build_object_rule(const Conjuncts& conjuncts) {
    ObjectRule rule;
    std::map<std::string_view, bool> names;  // name -> is required
    size_t pattern_count = 0;
    bool declares_properties = false;
    for (const Keywords* keywords : conjuncts) {
        budget_.spend_units(keywords->properties.size() + keywords->required.size());
        rule.min_properties = std::max(rule.min_properties, keywords->min_properties);
        rule.max_properties = std::min(rule.max_properties, keywords->max_properties);
        for (const auto& property : keywords->properties) names.try_emplace(property.first, false);
        for (const std::string& name : keywords->required) names[name] = true;
        pattern_count += keywords->pattern_properties.size();
        declares_properties |= keywords->declares_properties;
    }
    std::optional<Dfa> allowed = build_name_dfa(conjuncts);
    for (const auto& [name, required] : names) {
        budget_.spend_units(conjuncts.size() + (1 + pattern_count) * name.size() / 16 + pattern_count);
        SchemaSet set;
        for (const Keywords* keywords : conjuncts) keywords->append_property_schemas(name, set);
        static const SchemaNode unsatisfiable;
        const SchemaNode* value = &unsatisfiable;
        if (!allowed || allowed->accepts(name)) value = source_.intern_node(std::move(set));
        rule.properties.push_back({std::string(name), value, required});
    }
    const bool needs_undeclared = pattern_count == 0 && rule.min_properties > names.size();
    const bool allow_unmatched = !declares_properties || allow_undeclared_ || needs_undeclared;
    for (NameClass& name_class : classify_names(conjuncts, std::move(allowed))) {
        add_additional(conjuncts, std::move(name_class), allow_unmatched, rule);
    }
    index_properties(rule);
    return rule;
}

std::optional<Dfa> RuleBuilder::build_name_dfa(const Conjuncts& conjuncts) {
    SchemaSet set;
    for (const Keywords* keywords : conjuncts) {
        if (keywords->property_names) set.push_back(*keywords->property_names);
    }
    if (set.empty()) return std::nullopt;
    const SchemaNode* node = source_.intern_node(std::move(set));
    if (!source_.expand_node(node))
        throw_error("the schema is too complex: propertyNames is recursive or nested too deeply");
    std::deque<Dfa> alternatives;
    std::vector<const Dfa*> operands;
    for (const StringRule& rule : node->strings) {
        if (!rule.dfa && rule.min_length == 0 && rule.max_length == no_limit) return std::nullopt;
        operands.push_back(&alternatives.emplace_back(to_dfa(rule, budget_)));
    }
    return Dfa::from_union(operands, budget_);
}

auto RuleBuilder::classify_names(const Conjuncts& conjuncts, std::optional<Dfa> allowed) -> std::vector<NameClass> {
    std::vector<NameClass> classes = {{std::move(allowed)}};
    for (const Keywords* keywords : conjuncts) {
        for (const PatternProperty& pattern : keywords->pattern_properties) {
            const Dfa unmatched = pattern.names->compute_complement(budget_);
            std::vector<NameClass> refined;
            for (const NameClass& parent : classes) {
                for (const Dfa* side : {pattern.names.get(), &unmatched}) {
                    Dfa names = parent.names ? parent.names->intersect_with(*side, budget_) : *side;
                    if (names.empty()) continue;
                    budget_.spend_units(parent.matches.size());
                    refined.push_back({std::move(names), parent.matches});
                    if (side != &unmatched) refined.back().matches.insert(&pattern);
                }
            }
            classes = std::move(refined);
        }
    }
    return classes;
}

/// `allow_unmatched` says whether to accept names to which no schema applies.
void RuleBuilder::add_additional(const Conjuncts& conjuncts, NameClass group, bool allow_unmatched, ObjectRule& rule) {
    SchemaSet set;
    for (const Keywords* keywords : conjuncts) {
        const size_t old_size = set.size();
        for (const PatternProperty& pattern : keywords->pattern_properties) {
            if (group.matches.contains(&pattern)) set.push_back(pattern.value);
        }
        if (set.size() == old_size && keywords->additional_properties) set.push_back(*keywords->additional_properties);
    }
    if (set.empty() && !allow_unmatched) return;
    const auto names = group.names ? std::make_shared<const NameSet>(std::move(*group.names)) : nullptr;
    rule.additional.push_back({names, source_.intern_node(std::move(set))});
}

}  // namespace runnel::grammar
