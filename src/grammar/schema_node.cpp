#include "grammar/schema_node.h"

#include <algorithm>
#include <format>

#include "base/utf8.h"

namespace runnel::grammar {
namespace {

/// Returns null if the array may be empty.
const SchemaNode* find_deepest_required_item(const ArrayRule& rule) {
    const SchemaNode* deepest = nullptr;
    for (size_t i = 0; i < rule.min_items && i <= rule.prefix.size(); ++i) {
        if (!deepest || rule.get_item(i).min_depth > deepest->min_depth) deepest = &rule.get_item(i);
    }
    return deepest;
}

int compute_item_depth(const ArrayRule& rule) {
    if (rule.min_items > rule.max_items) return unsatisfiable_depth;
    const SchemaNode* required = find_deepest_required_item(rule);
    return required ? required->min_depth : 0;
}

/// Returns null if no property is required.
const Property* find_deepest_required_property(const ObjectRule& rule) {
    const Property* deepest = nullptr;
    for (const Property& property : rule.properties) {
        if (!property.required) continue;
        if (!deepest || property.value->min_depth > deepest->value->min_depth) deepest = &property;
    }
    return deepest;
}

int compute_property_depth(const ObjectRule& rule) {
    if (std::max(rule.min_properties, rule.required_count) > rule.max_properties) return unsatisfiable_depth;
    const Property* required = find_deepest_required_property(rule);
    const int deepest = required ? required->value->min_depth : 0;
    if (rule.min_properties <= rule.required_count) return deepest;

    std::vector<std::pair<int, uint32_t>> optional;  // (min_depth, number of properties)
    for (const Property& property : rule.properties) {
        if (!property.required) optional.emplace_back(property.value->min_depth, 1);
    }
    for (const AdditionalProperties& group : rule.additional) {
        optional.emplace_back(group.value->min_depth, group.names ? group.name_count : no_limit);
    }
    std::ranges::sort(optional);
    uint64_t available = rule.required_count;
    for (const auto& [depth, count] : optional) {
        available += count;
        if (available >= rule.min_properties) return std::max(deepest, depth);
    }
    return unsatisfiable_depth;
}

}  // namespace

NameSet::NameSet(Dfa names) : dfa(std::move(names)), suffix_counts(dfa.count_suffixes(max_count)) {
    is_exhaustible = std::ranges::any_of(suffix_counts, [](uint32_t count) { return count > 0 && count < max_count; });
}

const Property* ObjectRule::find_declared(std::string_view name) const {
    const auto found = std::ranges::lower_bound(properties, name, {}, &Property::name);
    return found != properties.end() && found->name == name ? &*found : nullptr;
}

const AdditionalProperties* ObjectRule::find_additional(std::string_view name) const {
    for (const AdditionalProperties& group : additional) {
        if (!group.names || group.names->dfa.accepts(name)) return &group;
    }
    return nullptr;
}

const SchemaNode* ObjectRule::find_value(std::string_view name) const {
    if (const Property* declared = find_declared(name)) return declared->value;
    const AdditionalProperties* group = find_additional(name);
    return group ? group->value : nullptr;
}

bool update_min_depth(SchemaNode& node) {
    const int previous_depth = node.min_depth;
    const bool accepts_literal = node.accepts_null || node.accepts_true || node.accepts_false;
    if (accepts_literal || !node.numbers.empty() || !node.strings.empty()) node.min_depth = 0;
    for (ArrayRule& rule : node.arrays) {
        rule.min_depth = std::min(1 + compute_item_depth(rule), unsatisfiable_depth);
        node.min_depth = std::min(node.min_depth, rule.min_depth);
    }
    for (ObjectRule& rule : node.objects) {
        rule.min_depth = std::min(1 + compute_property_depth(rule), unsatisfiable_depth);
        node.min_depth = std::min(node.min_depth, rule.min_depth);
    }
    return node.min_depth < previous_depth;
}

// Descends into the unsatisfiable child, considering only the first alternative of each node.
std::string explain_unsatisfiable(const SchemaNode& node) {
    const SchemaNode* current = &node;
    std::string path;
    for (int level = 0; level < max_nesting && current->min_depth == unsatisfiable_depth; ++level) {
        const std::string location = path.empty() ? "" : std::format(" at {}", utf8::truncate(path, 200));
        const auto* property = current->objects.empty() ? nullptr : find_deepest_required_property(current->objects[0]);
        const SchemaNode* item = current->arrays.empty() ? nullptr : find_deepest_required_item(current->arrays[0]);
        if (property && property->value->min_depth >= max_nesting) {
            const AdditionalProperties* group = current->objects[0].find_additional(property->name);
            if (group && property->value == group->value && property->value->objects.empty()) {
                return std::format(R"("required"{} names "{}", which "properties" lacks and )"
                                   R"("additionalProperties" forbids)",
                                   location, utf8::truncate(property->name, 200));
            }
            current = property->value;
            path += (path.empty() ? "" : ".") + property->name;
        } else if (item && item->min_depth >= max_nesting) {
            current = item;
            path += "[]";
        } else {
            return std::format("its keywords{} rule out every value", location);
        }
    }
    return "its required parts nest too deeply or recursively";
}

void index_properties(ObjectRule& rule, bool (*is_unquoted)(std::string_view)) {
    rule.can_be_arguments = true;
    std::ranges::sort(rule.properties, {}, &Property::name);
    rule.required_count = std::ranges::count(rule.properties, true, &Property::required);
    for (Property& property : rule.properties) {
        property.can_be_unquoted = is_unquoted(property.name);
        const bool may_be_needed = property.required || rule.min_properties > rule.required_count;
        if (may_be_needed && !property.can_be_unquoted) rule.can_be_arguments = false;
    }
    for (AdditionalProperties& group : rule.additional) {
        group.name_count = group.names ? group.names->suffix_counts[0] : NameSet::max_count;
        if (group.name_count == NameSet::max_count) continue;
        const auto is_in_group = [&group](const Property& property) { return group.names->dfa.accepts(property.name); };
        group.name_count -= std::ranges::count_if(rule.properties, is_in_group);
    }
}

}  // namespace runnel::grammar
