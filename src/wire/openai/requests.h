#pragma once

#include "wire/fields.h"
#include "wire/routes.h"

// Readers for OpenAI's request fields and llama-server's extensions. They follow the conventions of fields.h.
namespace runnel::openai {

ChatRequest read_chat_request(const Service& service, const JsonNode& request);
CompletionRequest read_completion_request(const Service& service, const JsonNode& request);

/// Overrides `chat` with the request fields that determine the prompt.
void read_prompt_fields(const JsonNode& request, bool supports_images, ChatRequest& chat);

/// Overrides `options` with tool_choice, the tool schemas and the response format. Tool names must be validated first.
void read_output_options(const JsonNode& request, StructuredOutputOptions& options);

struct StreamOptions {
    bool include_usage = false;
    bool timings_per_token = false;
};

inline StreamOptions read_stream_options(const JsonNode& request) {
    return {request["stream_options"]["include_usage"].value_or(false), request["timings_per_token"].value_or(false)};
}

}  // namespace runnel::openai
