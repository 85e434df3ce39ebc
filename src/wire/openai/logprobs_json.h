#pragma once

#include "service/prompt_scores.h"
#include "wire/routes.h"

// Serialization of logprobs for generated tokens, which other wire formats reuse, and for prompt tokens.
namespace runnel::openai {

/// Returns an empty string for control and end-of-generation tokens.
std::string_view get_token_bytes(const Tokenizer& tokenizer, TokenId token);

/// Writes an array of {"id", "token", "logprob", "bytes", "top_logprobs"}.
void write_logprobs(JsonWriter& out, const Tokenizer& tokenizer, std::span<const GeneratedToken> tokens);

/// Reads vLLM's `prompt_logprobs` field, the number of alternatives per prompt token. Returns nullopt if it is absent.
std::optional<int> read_prompt_logprobs(const JsonNode& request, bool is_streaming, int max_alternatives);

/// Writes null for the first token, then {ID: {"logprob", "rank", "decoded_token"}} for each later token: the prompt
/// token first, followed by up to max_count of the most probable alternatives.
void write_prompt_logprobs(JsonWriter& out, const Tokenizer& tokenizer, const PromptScores& scores, int max_count);

/// The tokens of a text completion, or of one of its chunks.
struct CompletionTokens {
    const PromptScores* echoed = nullptr;  ///< prompt tokens, listed before `generated`
    int max_alternatives = 0;              ///< per echoed token
    std::span<const GeneratedToken> generated;

    size_t count_echoed() const { return echoed != nullptr ? echoed->tokens.size() : 0; }
};

/// Writes OpenAI's parallel arrays and llama-server's `content`. Advances text_offset by the characters written.
void write_completion_logprobs(JsonWriter& out, const Tokenizer& tokenizer, const CompletionTokens& tokens,
                               size_t& text_offset);

}  // namespace runnel::openai
