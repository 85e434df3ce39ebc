#pragma once

#include "wire/fields.h"

namespace runnel::ollama {

/// These return a ChatRequest without messages if the request only loads the model.
ChatRequest read_chat_request(const Service& service, const JsonNode& request);
ChatRequest read_generate_request(const Service& service, const JsonNode& request);

}  // namespace runnel::ollama
