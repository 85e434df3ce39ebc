#pragma once

#include "base/json_node.h"

// Tools that a request names by a `type`, without a schema.
namespace runnel::anthropic {

/// Returns whether Anthropic's servers would run the tool.
bool is_server_tool(const JsonNode& tool);

/// Returns a typed client tool's description and parameters, or {} for a custom tool. Throws Error for other types.
Json describe_client_tool(const JsonNode& tool);

}  // namespace runnel::anthropic
