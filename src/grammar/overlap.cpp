#include "grammar/overlap.h"

#include <algorithm>

namespace runnel::grammar {
namespace {

constexpr int max_overlap_depth = 4;  // arrays and objects nested deeper are assumed to overlap

unsigned get_type_mask(const SchemaNode& node) {
    return (node.accepts_null ? types::null : 0) | (node.accepts_true ? types::true_value : 0) |
           (node.accepts_false ? types::false_value : 0) | (node.numbers.empty() ? 0 : types::number) |
           (node.strings.empty() ? 0 : types::string) | (node.arrays.empty() ? 0 : types::array) |
           (node.objects.empty() ? 0 : types::object);
}

/// Returns true if `a` and `b` diverge while each has a single path. Separates constants without a product automaton.
bool has_distinct_prefixes(const Dfa& a, const Dfa& b, WorkBudget& budget) {
    constexpr int characters_per_unit = 32;
    const auto is_linear = [](const Dfa::State& state) { return !state.accepting && state.edges.size() == 1; };
    const Dfa::State* left = &a[0];
    const Dfa::State* right = &b[0];
    for (int length = 1; is_linear(*left) && is_linear(*right); ++length) {
        const Dfa::Edge& first = left->edges[0];
        const Dfa::Edge& second = right->edges[0];
        if (first.range.last < second.range.first || second.range.last < first.range.first) return true;
        if (length % characters_per_unit == 0) budget.spend_units(1);
        left = &a[first.target];
        right = &b[second.target];
    }
    return false;
}

}  // namespace

unsigned OverlapFinder::find_common_types(const SchemaNode& a, const SchemaNode& b, int depth) {
    const bool is_a_expanded = source_.expand_node(&a);
    const bool is_b_expanded = source_.expand_node(&b);
    unsigned common = (is_a_expanded ? get_type_mask(a) : types::all) & (is_b_expanded ? get_type_mask(b) : types::all);
    if (!is_a_expanded || !is_b_expanded) return common;

    const auto clear_if_disjoint = [&](unsigned type, const auto& a_rules, const auto& b_rules, const auto& overlaps) {
        for (const auto& a_rule : a_rules) {
            for (const auto& b_rule : b_rules) {
                budget_.spend_units(1);
                if (overlaps(a_rule, b_rule)) return;
            }
        }
        common &= ~type;
    };
    const auto strings_overlap = [&](const auto& x, const auto& y) { return may_overlap(x, y); };
    const auto containers_overlap = [&](const auto& x, const auto& y) { return may_overlap(x, y, depth + 1); };
    clear_if_disjoint(types::number, a.numbers, b.numbers, std::mem_fn(&NumberRule::may_overlap));
    clear_if_disjoint(types::string, a.strings, b.strings, strings_overlap);
    if (depth == max_overlap_depth) return common;
    clear_if_disjoint(types::array, a.arrays, b.arrays, containers_overlap);
    clear_if_disjoint(types::object, a.objects, b.objects, containers_overlap);
    return common;
}

/// A null node accepts no value.
bool OverlapFinder::may_overlap_nodes(const SchemaNode* a, const SchemaNode* b, int depth) {
    if (!a || !b) return false;
    budget_.spend_units(1);
    const auto [entry, is_new] = cache_.try_emplace({a, b}, true);
    if (is_new) entry->second = find_common_types(*a, *b, depth) != 0;
    return entry->second;
}

bool OverlapFinder::may_overlap(const StringRule& a, const StringRule& b) {
    const uint32_t min_length = std::max(a.min_length, b.min_length);
    const uint32_t max_length = std::min(a.max_length, b.max_length);
    if (min_length > max_length) return false;
    if (!a.dfa && !b.dfa) return true;
    const auto has_valid_string = [&](const Dfa& dfa) {
        if (dfa.empty() || dfa[0].distance > max_length) return false;
        return dfa[0].distance >= min_length ||
               !dfa.intersect_with(Dfa::from_min_length(min_length, budget_), budget_).empty();
    };
    if (!a.dfa || !b.dfa || a.dfa == b.dfa) return has_valid_string(a.dfa ? *a.dfa : *b.dfa);
    return !has_distinct_prefixes(*a.dfa, *b.dfa, budget_) && has_valid_string(a.dfa->intersect_with(*b.dfa, budget_));
}

bool OverlapFinder::may_overlap(const ArrayRule& a, const ArrayRule& b, int depth) {
    const uint32_t min_count = std::max(a.min_items, b.min_items);
    if (min_count > std::min(a.max_items, b.max_items)) return false;
    for (size_t i = 0; i < min_count && i <= std::max(a.prefix.size(), b.prefix.size()); ++i) {
        if (!may_overlap_nodes(&a.get_item(i), &b.get_item(i), depth)) return false;
    }
    return true;
}

bool OverlapFinder::may_overlap(const ObjectRule& a, const ObjectRule& b, int depth) {
    const uint32_t min_count = std::max({a.min_properties, b.min_properties, a.required_count, b.required_count});
    if (min_count > std::min(a.max_properties, b.max_properties)) return false;
    budget_.spend_units((a.properties.size() + b.properties.size()) / 16);
    for (const ObjectRule* rule : {&a, &b}) {
        for (const Property& property : rule->properties) {
            if (!property.required) continue;
            if (!may_overlap_nodes(a.find_value(property.name), b.find_value(property.name), depth)) return false;
        }
    }
    return true;
}

}  // namespace runnel::grammar
