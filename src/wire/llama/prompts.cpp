// Handlers for /tokenize, /detokenize and /apply-template.
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/utf8.h"
#include "wire/llama/handlers.h"
#include "wire/openai/requests.h"

namespace runnel::llama {
namespace {

constexpr size_t max_tokenize_bytes = size_t{8} << 20;
constexpr size_t max_tokenize_bytes_with_pieces = size_t{1} << 20;
constexpr size_t max_detokenized_bytes = size_t{64} << 20;

Json serialize_piece(const Tokenizer& tokenizer, TokenId token) {
    const std::string_view piece = tokenizer.get_piece(token);
    return {{"id", token},
            {"piece", utf8::is_valid(piece) ? Json(piece) : Json(std::vector<uint8_t>(piece.begin(), piece.end()))}};
}

std::string serialize_text_object(std::string_view key, std::string_view bytes, const ResponseWriter& writer) {
    JsonWriter out(writer.on_part);
    out.begin_object({}, key);
    out.write_long_string(bytes);
    out.end_object();
    return out.take_text();
}

}  // namespace

std::string handle_tokenize(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const Tokenizer& tokenizer = service.get_tokenizer();
    const bool with_pieces = request["with_pieces"].value_or(false);
    const auto text = require_field(request["content"]).as<std::string>();
    const size_t max_bytes = with_pieces ? max_tokenize_bytes_with_pieces : max_tokenize_bytes;
    if (text.size() > max_bytes)
        throw_error("content may be at most {}, not {} bytes", format_bytes(max_bytes), text.size());

    charge_memory(text.size() * (1 + 2 * sizeof(TokenId)));
    std::vector<TokenId> tokens =
        request["parse_special"].value_or(true) ? tokenizer.encode(text) : tokenizer.encode_literal(text);
    if (request["add_special"].value_or(false)) tokenizer.add_bos(tokens);
    JsonWriter out(writer.on_part);
    out.begin_object({}, "tokens");
    out.write_array(tokens, [&](auto id) { out.write_value(with_pieces ? serialize_piece(tokenizer, id) : Json(id)); });
    out.end_object();
    return out.take_text();
}

std::string handle_detokenize(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const JsonNode tokens = require_field(request["tokens"]);
    tokens.check_value(tokens.is_array(), "an array of token ids");
    std::string bytes;
    for (const Json& token : *tokens.get_json()) {
        append_charged(bytes, service.get_tokenizer().get_piece(read_token(service, token, "an id in tokens")));
        if (bytes.size() > max_detokenized_bytes) {
            throw_error("tokens may decode to at most {} of text", format_bytes(max_detokenized_bytes));
        }
    }
    return serialize_text_object("content", bytes, writer);
}

std::string handle_apply_template(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    ChatRequest chat = service.make_default_chat();
    openai::read_prompt_fields(request, service.get_info().vision.has_value(), chat);
    return serialize_text_object("prompt", service.render_prompt(chat.conversation).text, writer);
}

}  // namespace runnel::llama
