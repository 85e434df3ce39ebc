// The input is {"schema", "strict", "tool_choice", "text", "tags"}. `schema` constrains a tool's arguments, or the
// content if there is no `tool_choice`. `text` is the output that the model prefers; `tags` selects LFM3's XML calls.
// Every token mask must be non-empty, and complete output must parse as the requested JSON or tool calls.

#include <nlohmann/json.hpp>

#include "chat/chat_format.h"
#include "fuzz_target.h"
#include "support/piece_tokenizer.h"
#include "wire/openai/requests.h"

namespace runnel::fuzz {
namespace {

constexpr TokenId turn_end_token = 0;

const Tokenizer& get_tokenizer() {
    static const Tokenizer tokenizer =
        make_piece_tokenizer({"ab", " a", "12", "é", "\xF0\x9F", "{\"", "\":", "\",", "\"}", "')]", "='", "\\u", " ,",
                              "\n</", ">\n", "</parameter>", "</function>", "<tool_call>", "</tool_call>"});
    return tokenizer;
}

/// Mimics the sampler: returns `preferred` if it is allowed, and otherwise a token from the mask.
TokenId choose_token(TokenConstraint& constraint, TokenId preferred) {
    if (constraint.is_allowed(preferred)) return preferred;
    std::vector<float> logits(get_tokenizer().size());
    constraint.apply_mask(logits);
    for (size_t i = 0; i < logits.size(); ++i) {
        const auto token = static_cast<TokenId>((preferred + i) % logits.size());
        if (logits[token] != 0) continue;
        expect(constraint.is_allowed(token), "the mask contains token {}, which is not allowed", token);
        return token;
    }
    expect(false, "the mask is empty");
    return preferred;
}

/// Generates toward `preferred_text`, then tries to close all open constructs. Returns nullopt if that fails.
std::optional<std::string> generate_output(TokenConstraint& constraint, std::string_view preferred_text) {
    constexpr size_t max_text_bytes = 300;
    const Tokenizer& tokenizer = get_tokenizer();
    static const std::vector<TokenId> closers = tokenizer.encode("<|tool_call_end|>) ] } \" ' : =");
    std::string text;
    const auto append_token = [&](TokenId token) {
        constraint.accept_token(token);
        if (token != turn_end_token) text += tokenizer.get_piece(token);
    };
    for (const TokenId preferred : tokenizer.encode(preferred_text.substr(0, max_text_bytes))) {
        append_token(choose_token(constraint, preferred));
    }
    constraint.get_forced_tokens();
    for (int i = 0; i < 16 && !constraint.is_allowed(turn_end_token); ++i) {
        const auto closer = std::find_if(closers.begin(), closers.end(), [&](TokenId token) {
            return tokenizer.get_piece(token) != " " && constraint.is_allowed(token);
        });
        append_token(choose_token(constraint, closer != closers.end() ? *closer : *tokenizer.find_token("0")));
    }
    return constraint.is_allowed(turn_end_token) ? std::optional(text) : std::nullopt;
}

void fuzz_schema(std::string_view input) {
    Json fields = parse_json(input, "the input");
    if (!fields.is_object() || !fields.contains("text") || !fields["text"].is_string()) return;
    const auto preferred_text = fields["text"].get<std::string>();
    const Json choice = fields["tool_choice"], schema = fields["schema"], strict = fields["strict"];
    const Json tools = Json::array({{{"function", {{"name", "f"}, {"parameters", schema}, {"strict", strict}}}}});
    const Json format = {{"type", "json_schema"}, {"json_schema", {{"schema", schema}, {"strict", strict}}}};
    const Json request =
        choice.is_null() ? Json{{"response_format", format}} : Json{{"tools", tools}, {"tool_choice", choice}};
    StructuredOutputOptions options;
    openai::read_output_options({&request, ""}, options);

    // XML values have no escapes, so a schema that requires one of these strings cannot be satisfied.
    const bool use_xml = fields["tags"] == true;
    const std::string schema_text = dump_json(schema);
    if (use_xml && (schema_text.contains("</parameter>") || schema_text.contains("<|im_end|>"))) return;
    const ChatFormat& chat_format = detect_chat_format(use_xml ? "<function=" : "");
    static const ConstraintCompiler pythonic_compiler(get_tokenizer(), detect_chat_format());
    static const ConstraintCompiler xml_compiler(get_tokenizer(), detect_chat_format("<function="));
    const std::unique_ptr<TokenConstraint> constraint =
        std::move((use_xml ? xml_compiler : pythonic_compiler).compile(options).per_sequence[0]);
    const std::optional<std::string> text = constraint ? generate_output(*constraint, preferred_text) : std::nullopt;
    if (!text) return;

    OutputParser parser(chat_format, make_parser_options(options));
    OutputDelta output = parser.feed(*text);
    output += parser.finish();
    options.streams_calls = true;
    OutputParser streaming(chat_format, make_parser_options(options));
    OutputDelta streamed = streaming.feed(*text);
    expect((streamed += streaming.finish()) == output, "streaming changes the parsed calls of {}", *text);
    if (choice.is_null()) expect(Json::accept(output.content), "the content is not JSON: {}", *text);
    if (choice != "required") return;
    expect(!output.calls.empty() && output.content.empty(), "expected only tool calls: {}", *text);
    for (const ToolCallDelta& call : output.calls) {
        expect(call.name == "f" && Json::accept(call.arguments), "invalid call: {}", *text);
    }
}

const Target schema_target("schema", Target::InputFormat::Json, fuzz_schema);

}  // namespace
}  // namespace runnel::fuzz
