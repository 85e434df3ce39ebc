#pragma once

#include "wire/fields.h"

// The `context` of /api/generate: a conversation as token IDs. Each message is its role, a newline and its text without
// special tokens, followed by EOS. The chat template renders the messages again, so the prompt matches /api/chat's.
namespace runnel::ollama {

/// Appends the messages of `context`. Throws Error for token IDs that encode_context did not return.
void read_context(const Service& service, const JsonNode& context, Conversation& conversation);

/// Encodes `history` followed by the assistant's `output`. Each image is replaced with a note.
std::vector<TokenId> encode_context(const Tokenizer& tokenizer, const Conversation& history, std::string_view output);

}  // namespace runnel::ollama
