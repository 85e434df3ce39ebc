#pragma once

#include <map>
#include <string>
#include <string_view>
#include <unordered_map>

#include "base/json.h"
#include "grammar/work_budget.h"

namespace runnel::grammar {

/// Resolves `$ref` values within one schema document.
class ReferenceResolver {
public:
    ReferenceResolver(const Json& root, WorkBudget& budget) : root_(root), budget_(budget) {}

    /// Returns the target of `reference`, the `$ref` of `schema`. Throws Error if it names another document, and
    /// InvalidSchemaError if its JSON Pointer or anchor does not exist.
    const Json& resolve(const Json& schema, std::string_view reference);

private:
    /// Indexes the `$id`, anchor and `$ref` keywords in `value`. `base_uri` must be a key of `targets_`.
    void index_identifiers(const Json& value, std::string_view base_uri);
    const Json* follow_pointer(const Json* target, std::string_view pointer);

    /// Looks up `key` in a cached index. Json's linear search would take quadratic time for many definitions.
    const Json* find_member(const Json& object, std::string_view key);

    const Json& root_;
    WorkBudget& budget_;
    std::map<std::string, const Json*> targets_;                   ///< by URI, with a fragment for an anchor
    std::unordered_map<const Json*, std::string_view> base_uris_;  ///< of the schemas that have a `$ref`
    std::unordered_map<const Json*, std::map<std::string_view, const Json*>> indices_;
};

}  // namespace runnel::grammar
