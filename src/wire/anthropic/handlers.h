#pragma once

#include "wire/routes.h"

/// Handlers for the Anthropic Messages API.
namespace runnel::anthropic {

Handler handle_messages, handle_count_tokens;

/// Returns {"type": "error", "error": {"type", "message"}}.
std::string serialize_failure(const Failure& failure);

}  // namespace runnel::anthropic
