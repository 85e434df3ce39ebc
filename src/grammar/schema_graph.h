#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/ignored_keywords.h"
#include "grammar/number_rule.h"
#include "grammar/string_rule.h"
#include "grammar/work_budget.h"

namespace runnel::grammar {

using SchemaId = uint32_t;                ///< an index into SchemaGraph::schemas
using SchemaSet = std::vector<SchemaId>;  ///< a conjunction: a value must satisfy every schema in the set

/// Bits of Keywords::types.
namespace types {
constexpr unsigned null = 1;
constexpr unsigned true_value = 2;
constexpr unsigned false_value = 4;
constexpr unsigned integer = 8;
constexpr unsigned fraction = 16;
constexpr unsigned number = integer | fraction;
constexpr unsigned string = 32;
constexpr unsigned array = 64;
constexpr unsigned object = 128;
constexpr unsigned all = 255;
}  // namespace types

/// A schema that a value must not satisfy.
struct Negation {
    SchemaId schema = 0;
    std::string_view keyword;  ///< the keyword that caused the negation; a string literal

    auto operator<=>(const Negation&) const = default;
};

struct PatternProperty {
    std::shared_ptr<const Dfa> names;
    SchemaId value = 0;
};

/// The validated keywords of one schema, with equivalent spellings normalized.
struct Keywords {
    unsigned types = types::all;
    SchemaSet all_of;
    std::vector<std::vector<SchemaId>> any_of;  ///< a value must satisfy one schema of each list
    std::vector<Negation> none_of;

    /// The types that the keywords apply to. They replace `type` if no schema of a value has an explicit one.
    unsigned implied_types = 0;
    bool has_explicit_type = false;  ///< through `type`, `enum` or `const`

    /// True if a keyword was ignored or a `format` was approximated, so that negating these fields would be inexact.
    bool is_approximate = false;

    NumberLimits number;

    uint32_t min_length = 0;
    uint32_t max_length = no_limit;
    std::vector<std::shared_ptr<const Dfa>> patterns;

    std::vector<SchemaId> prefix_items;
    std::optional<SchemaId> items;
    uint32_t min_items = 0;
    uint32_t max_items = no_limit;

    bool declares_properties = false;
    std::map<std::string, SchemaId, std::less<>> properties;
    std::vector<PatternProperty> pattern_properties;
    std::optional<SchemaId> additional_properties;
    std::optional<SchemaId> property_names;  ///< this schema accepts only strings
    std::vector<std::string> required;
    uint32_t min_properties = 0;
    uint32_t max_properties = no_limit;

    std::optional<SchemaId> get_item(size_t index) const {
        return index < prefix_items.size() ? prefix_items[index] : items;
    }

    /// Appends to `set` the schemas that apply to the value of the property `name`.
    void append_property_schemas(std::string_view name, SchemaSet& set) const {
        const size_t initial_size = set.size();
        if (const auto listed = properties.find(name); listed != properties.end()) set.push_back(listed->second);
        for (const auto& [names, value] : pattern_properties) {
            if (names->accepts(name)) set.push_back(value);
        }
        if (set.size() == initial_size && additional_properties) set.push_back(*additional_properties);
    }
};

struct SchemaGraph {
    std::deque<Keywords> schemas;
    SchemaId root = 0;
    IgnoredKeywords ignored_keywords;

    /// True if there is a negation, a dependency or a constraint on property names. These multiply the alternatives.
    bool has_conditions = false;

    SchemaId add_schema(Keywords keywords, WorkBudget& budget) {
        budget.spend_units(8);
        schemas.push_back(std::move(keywords));
        return schemas.size() - 1;
    }
};

}  // namespace runnel::grammar
