#include "wire/openai/logprobs_json.h"

#include <format>
#include <ranges>

#include <nlohmann/json.hpp>

#include "base/utf8.h"

namespace runnel::openai {
namespace {

/// Escapes each byte that is not valid UTF-8 as \xNN, so that distinct tokens get distinct strings.
std::string escape_invalid_utf8(std::string_view bytes) {
    std::string text;
    while (!bytes.empty()) {
        const utf8::DecodedCharacter decoded = utf8::decode(bytes);
        const size_t size = decoded.is_valid ? decoded.size : 1;
        text += decoded.is_valid ? std::string(bytes.substr(0, size))
                                 : std::format("\\x{:02x}", static_cast<uint8_t>(bytes[0]));
        bytes.remove_prefix(size);
    }
    return text;
}

std::string get_token_text(const Tokenizer& tokenizer, TokenId token) {
    return escape_invalid_utf8(get_token_bytes(tokenizer, token));
}

Json serialize_token(const Tokenizer& tokenizer, TokenId token, std::optional<float> logprob) {
    const std::string_view bytes = get_token_bytes(tokenizer, token);
    Json json = Json::object();
    json.get_ref<Json::object_t&>().reserve(4);  // an ordered object copies its members when it grows
    json["id"] = token;
    json["token"] = get_token_text(tokenizer, token);
    json["logprob"] = logprob ? Json(*logprob) : Json();
    json["bytes"] = std::vector<uint8_t>(bytes.begin(), bytes.end());
    return json;
}

void write_logprob(JsonWriter& out, const Tokenizer& tokenizer, TokenId token, std::optional<float> logprob,
                   std::span<const TokenLogprob> alternatives) {
    out.begin_object(serialize_token(tokenizer, token, logprob), "top_logprobs");
    out.write_array(alternatives, [&](TokenLogprob alternative) {
        out.write_value(serialize_token(tokenizer, alternative.token, alternative.logprob));
    });
    out.end_object();
}

struct LogprobEntry {
    TokenId id;
    std::optional<float> logprob;
    std::span<const TokenLogprob> alternatives;
    std::string_view bytes;  ///< the token's contribution to the choice's text
};

/// Echoed text includes control tokens, except a leading BOS.
LogprobEntry make_logprob_entry(const Tokenizer& tokenizer, const CompletionTokens& tokens, size_t index) {
    if (index >= tokens.count_echoed()) {
        const auto& [id, logprob, alternatives] = tokens.generated[index - tokens.count_echoed()];
        return {id, logprob, alternatives, get_token_bytes(tokenizer, id)};
    }
    const ScoredToken& token = tokens.echoed->tokens[index];
    const std::string_view piece = tokenizer.get_piece(token.id);
    if (index == 0) return {.id = token.id, .bytes = token.id == tokenizer.get_bos() ? "" : piece};
    return {token.id, token.logprob, tokens.echoed->get_alternatives(index, tokens.max_alternatives), piece};
}

}  // namespace

std::string_view get_token_bytes(const Tokenizer& tokenizer, TokenId token) {
    return tokenizer.is_control(token) || tokenizer.is_eog(token) ? "" : tokenizer.get_piece(token);
}

void write_logprobs(JsonWriter& out, const Tokenizer& tokenizer, std::span<const GeneratedToken> tokens) {
    out.write_array(tokens, [&](const GeneratedToken& token) {
        write_logprob(out, tokenizer, token.token, token.logprob, token.alternatives);
    });
}

std::optional<int> read_prompt_logprobs(const JsonNode& request, bool is_streaming, int max_alternatives) {
    const JsonNode field = request["prompt_logprobs"];
    if (!field) return std::nullopt;
    const int alternative_count = field.get_integer_or(0, 0, max_alternatives);
    if (!is_streaming) return alternative_count;
    if (alternative_count > 0) throw_error("prompt_logprobs cannot be streamed");
    return std::nullopt;  // matches vLLM, whose chunks have no prompt_logprobs field
}

void write_prompt_logprobs(JsonWriter& out, const Tokenizer& tokenizer, const PromptScores& scores, int max_count) {
    const auto make_entry = [&](float logprob, int rank, TokenId id) {
        const std::string text = escape_invalid_utf8(tokenizer.get_piece(id));
        return Json{{"logprob", logprob}, {"rank", rank}, {"decoded_token", text}};
    };
    out.write_array(std::views::iota(size_t{0}, scores.tokens.size()), [&](size_t position) {
        if (position == 0) return out.write_value(nullptr);
        const ScoredToken& token = scores.tokens[position];
        out.begin_object({}, std::to_string(token.id));
        out.write_value(make_entry(token.logprob, token.rank, token.id));
        for (int rank = 0; const auto [id, logprob] : scores.get_alternatives(position, max_count)) {
            ++rank;
            if (id == token.id) continue;
            out.write_key(std::to_string(id));
            out.write_value(make_entry(logprob, rank, id));
        }
        out.end_object();
    });
}

void write_completion_logprobs(JsonWriter& out, const Tokenizer& tokenizer, const CompletionTokens& tokens,
                               size_t& text_offset) {
    const auto write_column = [&](const std::function<void(const LogprobEntry&)>& write_item) {
        out.write_array(std::views::iota(size_t{0}, tokens.count_echoed() + tokens.generated.size()),
                        [&](size_t index) { write_item(make_logprob_entry(tokenizer, tokens, index)); });
    };
    out.begin_object({}, "tokens");
    write_column([&](const LogprobEntry& token) { out.write_value(escape_invalid_utf8(token.bytes)); });
    out.write_key("token_logprobs");
    write_column([&](const LogprobEntry& token) { out.write_value(token.logprob ? Json(*token.logprob) : Json()); });
    out.write_key("top_logprobs");
    write_column([&](const LogprobEntry& token) {
        Json top = token.logprob ? Json::object() : Json();
        for (const auto [id, logprob] : token.alternatives) top.emplace(get_token_text(tokenizer, id), logprob);
        out.write_value(top);
    });
    out.write_key("text_offset");
    write_column([&](const LogprobEntry& token) {
        out.write_value(text_offset);
        for (const char byte : token.bytes) text_offset += !utf8::is_continuation(byte);
    });
    out.write_key("content");
    write_column(
        [&](const auto& token) { write_logprob(out, tokenizer, token.id, token.logprob, token.alternatives); });
    out.end_object();
}

}  // namespace runnel::openai
