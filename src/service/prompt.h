#pragma once

#include <span>

#include "chat/chat_template.h"
#include "engine/engine.h"
#include "service/image_loader.h"
#include "service/requests.h"

namespace runnel {

struct TokenPrompt {
    std::vector<TokenId> tokens;
    std::vector<MultimodalInput> images;
};

/// Compiles `source`, or the model's own chat template if `source` is empty.
ChatTemplate load_chat_template(const Metadata& metadata, const Tokenizer& tokenizer, const std::string& source = "");

// The following functions throw ContextExceeded if the prompt exceeds max(context length, min_token_limit). The work
// done before the throw is proportional to that limit, not to the input size.

ChatPrompt render_chat(const Engine& engine, const ChatTemplate& chat_template, const Conversation& conversation,
                       int min_token_limit);

/// Tokenizes `chat` and expands each image placeholder. image_loader may be null if there are no images. After a stop
/// request, the result ends before the next image, since nothing will be generated from it.
TokenPrompt tokenize_chat(const Engine& engine, const ChatPrompt& chat, const ChatFormat& chat_format,
                          ImageLoader* image_loader, const std::optional<Sha256>& cache_scope,
                          const std::stop_token& stop, int min_token_limit);

std::vector<TokenId> tokenize_text(const Engine& engine, std::span<const PromptPart> parts, bool adds_bos);

}  // namespace runnel
