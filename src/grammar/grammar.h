#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/json.h"
#include "grammar/ignored_keywords.h"
#include "grammar/matcher.h"

namespace runnel::grammar {

/// A compiled JSON Schema or list of tools. It is immutable and must outlive its matchers. A keyword that cannot be
/// enforced throws Error if the schema is `strict`, and is ignored otherwise. InvalidSchemaError is never ignored.
class Grammar {
public:
    virtual ~Grammar() = default;

    virtual Matcher make_matcher() const = 0;

    /// Returns the work units spent on compilation. The grammar holds at most a few dozen bytes per unit.
    virtual size_t get_cost() const = 0;

    virtual IgnoredKeywords get_ignored_keywords() const = 0;
};

/// Matches one JSON value. Throws Error, prefixed with `field_name`, if `schema` is unsatisfiable or too complex.
std::unique_ptr<const Grammar> compile_json(const Json& schema, bool strict, std::string_view field_name);

struct ToolSchema {
    std::string name;
    const Json* parameters = nullptr;  ///< null for a tool without parameters
    bool strict = false;
    std::string field_name;  ///< identifies `parameters` in error messages
};

struct ToolCallOptions {
    bool single_call = false;

    /// Set when tool calls are optional, so that every valid call passes unchanged. Accepts long runs of whitespace,
    /// any number of calls, 2.0 as an integer, and undeclared properties unless the schema is strict or forbids them.
    bool lenient = false;

    /// Accepts calls of undeclared tools, with any arguments, and the aliases of grammar/tool_names.h.
    bool allows_undeclared_tools = false;
};

/// A grammar whose `make_matcher` matches the text between the delimiters of a tool call block.
class ToolCallGrammar : public Grammar {
public:
    /// Returns a matcher for the syntax that also counts as tool calls without delimiters.
    virtual Matcher make_undelimited_matcher() const = 0;
};

/// Accepts `[name(key=value, ...), ...]`, a JSON `{"name", "arguments"}` object or an array of them. Requires a tool.
std::unique_ptr<const ToolCallGrammar> compile_pythonic_calls(std::span<const ToolSchema> tools,
                                                              const ToolCallOptions& options);

/// Accepts one call in the syntax of grammar/tags.h. Throws Error if a tool's name is not a valid tag name.
std::unique_ptr<const ToolCallGrammar> compile_xml_calls(std::span<const ToolSchema> tools,
                                                         const ToolCallOptions& options);

}  // namespace runnel::grammar
