#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/json.h"
#include "grammar/schema_graph.h"

namespace runnel::grammar {

/// Compiled regular expressions by pattern. The tools of one request often share patterns.
using PatternCache = std::map<std::string, std::shared_ptr<const Dfa>, std::less<>>;

/// The policy for a keyword that is malformed or cannot be enforced.
enum class Enforcement : uint8_t {
    Strict,       ///< throw Error
    Relaxed,      ///< ignore the keyword
    NoConditions  ///< also ignore every keyword that would set SchemaGraph::has_conditions
};

/// Whether a schema describes the content or the arguments of a tool, which must be an object.
enum class RootKind : uint8_t { Value, Arguments };

/// Throws InvalidSchemaError for a dangling local `$ref` and for a root without a usable keyword. With RootKind::Value,
/// it also throws for a malformed `type` or subschema, a misplaced schema and a `$ref` cycle without a keyword.
SchemaGraph read_schema(const Json& root, RootKind root_kind, Enforcement enforcement, PatternCache& patterns,
                        WorkBudget& budget);

}  // namespace runnel::grammar
