#pragma once

#include "wire/routes.h"

namespace runnel::openai {

Handler handle_chat_completion, handle_count_tokens, handle_completion, handle_embeddings, handle_list_models,
    handle_get_model;

/// Returns {"error": {"message", "type", "code"}}.
std::string serialize_failure(const Failure& failure);
std::string serialize_chat_failure(const Failure& failure);
/// Returns the error message. A context overflow gets the text that client libraries match to shorten a chat.
std::string format_chat_error(const Failure& failure);

/// These return an entry of /v1/models; describe_model_name returns only the fields that need no loaded model.
Json describe_model(const Service& service);
Json describe_model_name(const std::string& name, int64_t created);

std::string_view get_error_type(int status);
std::string serialize_token_count(int token_count);

}  // namespace runnel::openai
