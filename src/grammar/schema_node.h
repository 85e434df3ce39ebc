#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "grammar/number_rule.h"
#include "grammar/string_rule.h"

/// The compiled form of a JSON Schema: references are resolved, `allOf` is merged and alternatives are grouped by type.
namespace runnel::grammar {

constexpr int max_nesting = 48;  ///< levels of arrays and objects that a schema may require

/// `min_depth` is the smallest nesting depth of any accepted value. This value means that none fits in `max_nesting`.
constexpr int unsatisfiable_depth = max_nesting + 1;

/// Returns whether a SchemaNode, ArrayRule or ObjectRule accepts any value.
inline constexpr auto is_satisfiable = [](const auto& schema) { return schema.min_depth < unsatisfiable_depth; };

struct SchemaNode;

struct ArrayRule {
    std::vector<const SchemaNode*> prefix;
    const SchemaNode* items = nullptr;  ///< the schema of the items after `prefix`
    uint32_t min_items = 0;
    uint32_t max_items = no_limit;
    int min_depth = unsatisfiable_depth;

    const SchemaNode& get_item(size_t index) const { return *(index < prefix.size() ? prefix[index] : items); }
};

struct Property {
    std::string name;
    const SchemaNode* value = nullptr;
    bool required = false;
    bool can_be_unquoted = false;
    uint8_t parsed_types = 0;  ///< XML calls: the non-string types that the parser infers from the value's text
};

/// The property names that a pattern allows. Keys are unique, so the matcher must detect a prefix with no unused name.
struct NameSet {
    static constexpr uint32_t max_count = 1 << 16;  ///< counts saturate here, above what any output can use

    explicit NameSet(Dfa names);

    Dfa dfa;
    std::vector<uint32_t> suffix_counts;  ///< the number of names accepted from each DFA state
    bool is_exhaustible = false;          ///< some prefix has fewer than `max_count` names
};

/// A class of undeclared properties whose values share one schema.
struct AdditionalProperties {
    std::shared_ptr<const NameSet> names;  ///< null accepts any name; declared names are always excluded
    const SchemaNode* value = nullptr;
    uint8_t parsed_types = 0;
    uint32_t name_count = 0;  ///< saturates at NameSet::max_count
};

struct ObjectRule {
    std::vector<Property> properties;              ///< sorted by name
    std::vector<AdditionalProperties> additional;  ///< their name sets are disjoint
    uint32_t required_count = 0;
    uint32_t min_properties = 0;
    uint32_t max_properties = no_limit;
    int min_depth = unsatisfiable_depth;
    bool can_be_arguments = true;  ///< can be written with unquoted keys
    /// Maps the `hash_key` of a folded tool name to its index in `properties`, for the tools that have aliases.
    std::map<uint64_t, uint32_t> aliases;

    /// Each function returns null if nothing matches `name`.
    const Property* find_declared(std::string_view name) const;
    const AdditionalProperties* find_additional(std::string_view name) const;
    const SchemaNode* find_value(std::string_view name) const;
};

/// The union of the values that its rules accept.
struct SchemaNode {
    bool accepts_null = false;
    bool accepts_true = false;
    bool accepts_false = false;
    std::vector<NumberRule> numbers;
    std::vector<StringRule> strings;
    std::vector<ArrayRule> arrays;
    std::vector<ObjectRule> objects;
    int min_depth = unsatisfiable_depth;
};

/// Recomputes `min_depth` of `node` and its rules from their children. Returns whether `node.min_depth` decreased.
bool update_min_depth(SchemaNode& node);

/// Returns a phrase for an error message that says why `node` has no value within `max_nesting`.
std::string explain_unsatisfiable(const SchemaNode& node);

/// FNV-1a, continued from `hash`.
constexpr uint64_t hash_key(std::string_view key, uint64_t hash = 0xCBF29CE484222325) {
    for (const char byte : key) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
    return hash;
}

/// Sorts the properties by name and computes the fields of `rule` that derive from them.
void index_properties(ObjectRule& rule, bool (*is_unquoted)(std::string_view) = is_valid_unquoted_name);

}  // namespace runnel::grammar
