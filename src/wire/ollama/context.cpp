#include "wire/ollama/context.h"

#include <algorithm>
#include <array>

#include <nlohmann/json.hpp>

#include "base/request_memory.h"
#include "base/utf8.h"
#include "wire/conversation_builder.h"

namespace runnel::ollama {
namespace {

/// Indexed by Role. Clients store contexts, so a new encoding must use different headers.
constexpr std::array<std::string_view, 3> context_headers = {"system\n", "user\n", "assistant\n"};

[[noreturn]] void throw_invalid_context() {
    throw_error("context must be the unchanged value that /api/generate returned for this model");
}

}  // namespace

void read_context(const Service& service, const JsonNode& context, Conversation& conversation) {
    context.check_value(context.is_array(), "an array of token ids");
    const Tokenizer& tokenizer = service.get_tokenizer();
    std::string text;
    for (const Json& id : *context.get_json()) {
        if (id != tokenizer.get_eos().value_or(no_token)) {
            append_charged(text, tokenizer.get_piece(read_token(service, id, "a token id in context")));
            continue;
        }
        const auto* header = std::ranges::find_if(context_headers, [&](auto start) { return text.starts_with(start); });
        if (header == context_headers.end() || !utf8::is_valid(text)) throw_invalid_context();
        text.erase(0, header->size());
        add_message(static_cast<Role>(header - context_headers.begin()), conversation).text = std::exchange(text, {});
    }
    if (!text.empty()) throw_invalid_context();
}

std::vector<TokenId> encode_context(const Tokenizer& tokenizer, const Conversation& history, std::string_view output) {
    std::vector<TokenId> tokens;
    const auto append_message = [&](Role role, size_t image_count, std::string_view content) {
        std::string text(context_headers.at(static_cast<size_t>(role)));
        for (size_t i = 0; i < image_count; ++i) text += "[An image was here, and is no longer available.]";
        tokens.append_range(tokenizer.encode_literal(text.append(content)));
        tokens.push_back(tokenizer.get_eos().value_or(no_token));
    };
    for (const Message& message : history.messages) append_message(message.role, message.images.size(), message.text);
    append_message(Role::Assistant, 0, utf8::sanitize(output));
    return tokens;
}

}  // namespace runnel::ollama
