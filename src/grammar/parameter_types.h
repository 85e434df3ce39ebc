#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "grammar/grammar.h"

/// In XML tool calls, only the schema distinguishes the number 12 from the string "12". Type masks are `types` bits.
namespace runnel::grammar {

/// Returns the types other than string of which `node` accepts some value.
unsigned get_non_string_types(const SchemaNode& node);

/// The non-string types that each parameter of a tool may have.
class ParameterTypes {
public:
    /// Treats every parameter as a string.
    ParameterTypes() = default;
    explicit ParameterTypes(const SchemaNode& arguments);
    explicit ParameterTypes(const ToolSchema& tool);

    unsigned get_types(std::string_view name) const;
    bool may_be_string(std::string_view name) const { return !non_string_names_.contains(name); }

    /// Returns whether a JSON object in a sole parameter `name` is unwrapped into the call's arguments.
    bool is_wrapper(std::string_view name) const;

    using TypesByName = std::map<std::string, unsigned, std::less<>>;
    const TypesByName& get_declared() const { return declared_; }

    /// Returns 0 unless the schema of the additional properties excludes strings.
    unsigned get_undeclared_types() const { return undeclared_; }

private:
    TypesByName declared_;
    std::set<std::string, std::less<>> non_string_names_;
    unsigned undeclared_ = 0;
};

/// Returns `text` as JSON if it is a value of one of `types`: non-string JSON, or True, False or None.
std::optional<std::string_view> parse_typed_value(std::string_view text, unsigned types);

/// Returns false only if parse_typed_value rejects every string that starts with `text`.
bool may_be_typed_prefix(std::string_view text, unsigned types);

}  // namespace runnel::grammar
