#pragma once

#include "wire/routes.h"

/// Handlers for the OpenAI Responses API.
namespace runnel::responses {

Handler handle_responses, handle_count_tokens;

/// Returns {"error": {"message", "type", "param", "code"}}.
std::string serialize_failure(const Failure& failure);

}  // namespace runnel::responses
