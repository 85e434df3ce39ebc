#include "service/prompt.h"

#include <algorithm>
#include <climits>

#include "base/json_node.h"
#include "base/request_memory.h"
#include "chat/chat_format.h"

namespace runnel {
namespace {

constexpr size_t max_request_images = 128;
constexpr int64_t max_request_pixels = int64_t{1} << 29;

size_t get_token_limit(const Engine& engine, int min_token_limit) {
    return std::max(engine.get_info().context_length, min_token_limit);
}

void check_context_length(const Engine& engine, size_t token_count, int min_token_limit = 0) {
    if (token_count > get_token_limit(engine, min_token_limit))
        throw ContextExceeded(std::min<size_t>(token_count, INT_MAX), engine.get_info().context_length);
}

/// Tokenizes long texts slice by slice and throws ContextExceeded with an estimate once the count exceeds twice the
/// context length. Slicing adds a few tokens, so closer cases are left to check_context_length.
void check_estimated_length(const Engine& engine, const std::vector<std::string_view>& texts, int min_token_limit = 0) {
    constexpr size_t slice_bytes = size_t{64} << 10;
    constexpr size_t max_exact_bytes = size_t{1} << 20;
    size_t total_bytes = 0;
    for (const std::string_view text : texts) total_bytes += text.size();
    if (total_bytes <= max_exact_bytes) return;
    size_t token_count = 0;
    size_t done_bytes = 0;
    for (const std::string_view text : texts) {
        for (size_t offset = 0; offset < text.size(); offset += slice_bytes) {
            token_count += engine.get_tokenizer().encode(text.substr(offset, slice_bytes)).size();
            done_bytes += std::min(slice_bytes, text.size() - offset);
            if (token_count > 2 * get_token_limit(engine, min_token_limit) && done_bytes < total_bytes)
                check_context_length(engine, token_count * total_bytes / done_bytes);
        }
    }
}

/// Returns a lower bound on the tokens of `json` under any spacing and escaping: one per two values, and one per
/// max_piece_bytes of string content.
size_t estimate_min_tokens(std::string_view json, size_t max_piece_bytes) {
    size_t value_count = 0;
    size_t string_bytes = 0;
    bool in_string = false;
    for (size_t i = 0; i < json.size(); ++i) {
        if (json[i] == '"') in_string = !in_string;
        string_bytes += in_string ? 1 : 0;
        value_count += !in_string && (json[i] == ',' || json[i] == '[' || json[i] == '{') ? 1 : 0;
        if (json[i] == '\\') i += json.substr(i + 1).starts_with('u') ? 5 : 1;
    }
    return std::max(value_count / 2, string_bytes / max_piece_bytes);
}

bool is_deferred(const Json& definition) {
    const JsonNode tool(&definition, "");
    return tool.find("defer_loading") || tool.find("function").find("defer_loading");
}

/// Rejects a conversation before rendering if a lower bound on its token count already exceeds the context length.
void check_min_length(const Engine& engine, const Conversation& conversation, bool lists_every_tool,
                      int min_token_limit) {
    constexpr size_t max_unchecked_tokens = 4096;
    const size_t piece_bytes = engine.get_tokenizer().get_max_piece_bytes();
    size_t token_count = conversation.messages.size();
    for (const Message& message : conversation.messages) {
        for (const ToolCall& call : message.calls) token_count += 2 + estimate_min_tokens(call.arguments, piece_bytes);
    }
    for (const Json* tool : conversation.tools) {
        if (lists_every_tool || !is_deferred(*tool)) token_count += estimate_min_tokens(dump_json(*tool), piece_bytes);
    }
    if (token_count > max_unchecked_tokens) check_context_length(engine, token_count, min_token_limit);
}

std::vector<TokenId> encode_span(const Tokenizer& tokenizer, const ChatPrompt& chat, ByteRange span) {
    std::vector<ByteRange> literal_ranges;
    for (const ByteRange& range : chat.literal_ranges) {
        const size_t begin = std::max(range.begin, span.begin);
        const size_t end = std::min(range.end, span.end);
        if (begin < end) literal_ranges.push_back({begin - span.begin, end - span.begin});
    }
    return tokenizer.encode(std::string_view(chat.text).substr(span.begin, span.end - span.begin), literal_ranges);
}

/// Returns the token sequences before the first image, between images, and after the last image.
std::vector<std::vector<TokenId>> encode_around_images(const Engine& engine, const ChatPrompt& chat) {
    const Tokenizer& tokenizer = engine.get_tokenizer();
    std::vector<std::vector<TokenId>> parts;
    size_t begin = 0;
    for (const ImagePlaceholder& placeholder : chat.images) {
        parts.push_back(encode_span(tokenizer, chat, {begin, placeholder.range.begin}));
        begin = placeholder.range.end;
    }
    parts.push_back(encode_span(tokenizer, chat, {begin, chat.text.size()}));

    std::vector<TokenId>& first = parts.front();
    if (const std::optional<TokenId> bos = tokenizer.get_bos(); engine.get_info().chat_needs_bos) {
        first.erase(first.begin(), std::find_if(first.begin(), first.end(), [bos](TokenId id) { return id != *bos; }));
        first.insert(first.begin(), *bos);
    }
    return parts;
}

void append_image(const Tokenizer& tokenizer, const ChatFormat& chat_format, const TiledImage& image,
                  TokenPrompt& prompt) {
    for (const auto& [delimiter, tile] : chat_format.render_image(image)) {
        if (tile) prompt.images.push_back({static_cast<int>(prompt.tokens.size()), tile});
        const std::string_view marker = tile ? chat_format.get_delimiters().image_token : delimiter;
        const std::optional<TokenId> token = tokenizer.find_token(marker);
        if (!token) throw_error("the model's vocabulary has no {}, which this image requires", marker);
        prompt.tokens.insert(prompt.tokens.end(), tile ? tile->token_count : 1, *token);
    }
}

}  // namespace

ChatTemplate load_chat_template(const Metadata& metadata, const Tokenizer& tokenizer, const std::string& source) {
    return {source.empty() ? metadata.find<std::string>("tokenizer.chat_template").value_or("") : source,
            tokenizer.get_piece(tokenizer.get_bos().value_or(no_token)),
            tokenizer.get_piece(tokenizer.get_eos().value_or(no_token))};
}

ChatPrompt render_chat(const Engine& engine, const ChatTemplate& chat_template, const Conversation& conversation,
                       int min_token_limit) {
    check_min_length(engine, conversation, !chat_template.get_capabilities().defers_tools, min_token_limit);
    try {
        ChatPrompt prompt = chat_template.render(conversation);
        charge_memory(prompt.text.size() + prompt.literal_ranges.size() * sizeof(ByteRange));
        return prompt;
    } catch (const Error&) {
        // If the length caused the error, throw ContextExceeded, whose message makes clients shorten the chat.
        std::vector<std::string_view> texts;
        texts.reserve(conversation.messages.size());
        for (const Message& message : conversation.messages) texts.emplace_back(message.text);
        check_estimated_length(engine, texts);
        throw;
    }
}

TokenPrompt tokenize_chat(const Engine& engine, const ChatPrompt& chat, const ChatFormat& chat_format,
                          ImageLoader* image_loader, const std::optional<Sha256>& cache_scope,
                          const std::stop_token& stop, int min_token_limit) {
    if (chat.images.size() > max_request_images) {
        throw_error("messages may have at most {} images, not {}", max_request_images, chat.images.size());
    }
    check_estimated_length(engine, {chat.text}, min_token_limit);
    const std::vector<std::vector<TokenId>> parts = encode_around_images(engine, chat);
    size_t remaining_tokens = 0;
    for (const std::vector<TokenId>& part : parts) remaining_tokens += part.size();

    TokenPrompt prompt;
    int64_t pixel_count = 0;
    for (size_t i = 0;; ++i) {
        check_context_length(engine, prompt.tokens.size() + remaining_tokens, min_token_limit);
        prompt.tokens.append_range(parts[i]);
        remaining_tokens -= parts[i].size();
        if (i == chat.images.size() || (stop.stop_requested() && !prompt.tokens.empty())) return prompt;

        const ImageInput& input = *chat.images[i].image;
        try {
            const LoadedImage image = image_loader->load_image(input, cache_scope);
            charge_memory(image.tile_bytes);
            pixel_count += image.pixel_count;
            if (pixel_count > max_request_pixels)
                throw_error("the images have more than {} pixels in total", max_request_pixels);
            append_image(engine.get_tokenizer(), chat_format, image.tiled, prompt);
        } catch (const Error& error) {
            throw_error("{}: {}", input.field_name, error.what());
        }
    }
}

std::vector<TokenId> tokenize_text(const Engine& engine, std::span<const PromptPart> parts, bool adds_bos) {
    std::vector<TokenId> tokens;
    for (const PromptPart& part : parts) {
        if (const auto* text = std::get_if<std::string_view>(&part)) {
            check_estimated_length(engine, {*text});
            tokens.append_range(engine.get_tokenizer().encode(*text));
            if (adds_bos && &part == parts.data()) engine.get_tokenizer().add_bos(tokens);
            check_context_length(engine, tokens.size());
        } else {
            tokens.push_back(std::get<TokenId>(part));
        }
    }
    if (tokens.empty()) throw_error("prompt must not be empty");
    check_context_length(engine, tokens.size());
    return tokens;
}

}  // namespace runnel
