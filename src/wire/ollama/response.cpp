// Handlers for /api/chat and /api/generate.
#include <chrono>
#include <cmath>
#include <format>

#include "service/truncate_history.h"
#include "wire/ollama/context.h"
#include "wire/ollama/handlers.h"
#include "wire/ollama/request.h"
#include "wire/openai/logprobs_json.h"
#include "wire/openai/response_envelope.h"
#include "wire/random_id.h"

namespace runnel::ollama {
namespace {

/// Serializes each event as one JSON object: a line of a stream, or the non-streaming response.
class ChatResponse {
public:
    ChatResponse(const Service& service, const JsonNode& request, const GenerationSettings& settings,
                 const ResponseWriter& writer, bool is_chat)
        : tokenizer_(service.get_tokenizer()),
          model_(request["model"].value_or(service.get_name())),
          settings_(settings),
          writer_(writer),
          is_chat_(is_chat) {}

    /// Every line of the stream must be an object, so the keep-alive is an object with empty content.
    StreamCallbacks make_callbacks() {
        return writer_.make_callbacks(
            settings_.stream, [this](const OutputEvent& event) { return consume_event(event); },
            [this](const GenerationCounts& /*usage*/) { send_line({}, {{"done", false}}); });
    }

    /// Responds to a request without messages, which Ollama clients send to load or unload a model.
    std::string serialize_load_response(const JsonNode& keep_alive) {
        const bool is_unload = keep_alive == "0" || keep_alive == "0s" || keep_alive == "0m" ||
                               (keep_alive && *keep_alive.get_json() == 0);
        JsonWriter out;
        write_object(out, {}, {{"done", true}, {"done_reason", is_unload ? "unload" : "load"}});
        return out.take_text();
    }

    /// Adds `conversation`, which must outlive this object, and the output to the last line as `context`.
    void enable_context(const Conversation& conversation) { conversation_ = &conversation; }

    /// Returns an empty string when streaming.
    std::string serialize_body() {
        if (settings_.stream) return "";
        JsonWriter out(writer_.on_part);
        write_object(out, output_, final_fields_);
        return out.take_text();
    }

private:
    bool consume_event(const OutputEvent& event) {
        if (settings_.top_logprobs) pending_tokens_.append_range(event.tokens);
        if (event.finish_reason) final_fields_ = serialize_final_fields(*event.finish_reason, event.usage);
        if (conversation_ != nullptr) {
            append_charged(content_, event.delta.content);
            if (event.finish_reason) final_fields_["context"] = encode_context(tokenizer_, *conversation_, content_);
        }
        if (!settings_.stream) {
            output_ = event.delta;
            return false;
        }
        // Some clients ignore tool calls in the last line, so the final fields get a separate line.
        if (!event.delta.empty()) send_line(event.delta, {{"done", false}});
        if (event.finish_reason) send_line({}, final_fields_);
        return !event.delta.empty();
    }

    /// Durations are in nanoseconds.
    Json serialize_final_fields(FinishReason reason, const GenerationCounts& usage) const {
        return {{"done", true},
                {"done_reason", openai::serialize_finish_reason(reason, false)},
                {"total_duration", std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_time_).count()},
                {"load_duration", 0},
                {"prompt_eval_count", usage.prompt_tokens},
                {"prompt_eval_duration", std::llround(1e6 * usage.prompt_ms)},
                {"eval_count", usage.generated_tokens},
                {"eval_duration", std::llround(1e6 * usage.generation_ms)}};
    }

    void send_line(const OutputDelta& delta, const Json& extra_fields) {
        JsonWriter out;
        write_object(out, delta, extra_fields);
        writer_.on_chunk(out.take_text(), {});
    }

    void write_object(JsonWriter& out, const OutputDelta& delta, const Json& extra_fields) {
        out.begin_object({{"model", model_}, {"created_at", format_rfc3339(std::time(nullptr))}},
                         is_chat_ ? "message" : "response");
        if (is_chat_) out.begin_object({{"role", "assistant"}}, "content");
        out.write_long_string(delta.content);
        if (!delta.reasoning.empty()) {
            out.write_key("thinking");
            out.write_long_string(delta.reasoning);
        }
        if (!delta.calls.empty()) {
            out.write_key("tool_calls");
            out.write_array(delta.calls, [&](const ToolCallDelta& call) {
                out.begin_object({{"id", make_random_id("call_")}}, "function");
                out.begin_object({{"index", sent_call_count_++}, {"name", call.name}}, "arguments");
                out.write_raw(call.arguments);
                out.end_object();
                out.end_object();
            });
        }
        if (is_chat_) out.end_object();
        if (!pending_tokens_.empty()) {
            out.write_key("logprobs");
            openai::write_logprobs(out, tokenizer_, std::exchange(pending_tokens_, {}));
        }
        out.end_object(extra_fields);
    }

    const Tokenizer& tokenizer_;
    const std::string model_;
    const GenerationSettings& settings_;
    const ResponseWriter& writer_;
    const bool is_chat_;
    const std::chrono::steady_clock::time_point start_time_ = std::chrono::steady_clock::now();
    OutputDelta output_;  ///< set only when not streaming
    Json final_fields_;
    std::vector<GeneratedToken> pending_tokens_;  ///< tokens whose text is still buffered
    int sent_call_count_ = 0;
    const Conversation* conversation_ = nullptr;
    std::string content_;  ///< collected only for `context`
};

/// Drops the oldest turns if the conversation exceeds the context length, because Ollama clients expect no error.
void chat_with_truncation(const Service& service, const JsonNode& request, ChatRequest& chat,
                          const StreamCallbacks& callbacks) try {
    service.chat(chat, callbacks);
} catch (const ContextExceeded& overflow) {
    if (!request["truncate"].value_or(true)) throw;
    const int reserved_tokens = std::min(chat.settings.max_tokens.value_or(INT_MAX), overflow.context_length / 8);
    const size_t dropped_count = truncate_history(service, overflow.prompt_tokens, reserved_tokens, chat, callbacks);
    if (dropped_count == 0) throw;
    service.get_options().engine.log(
        std::format("note: {} tokens overflow the context of {}, so the {} oldest messages are dropped",
                    overflow.prompt_tokens, overflow.context_length, dropped_count));
    service.chat(chat, callbacks);
}

}  // namespace

std::string handle_chat(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    ChatRequest chat = read_chat_request(service, request);
    ChatResponse response(service, request, chat.settings, writer, true);
    if (chat.conversation.messages.empty()) return response.serialize_load_response(request["keep_alive"]);
    chat_with_truncation(service, request, chat, response.make_callbacks());
    return response.serialize_body();
}

std::string handle_generate(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    ChatRequest chat = read_generate_request(service, request);
    ChatResponse response(service, request, chat.settings, writer, false);
    if (chat.conversation.messages.empty()) return response.serialize_load_response(request["keep_alive"]);
    if (request["raw"].value_or(false)) {
        const PromptPart prompt = chat.conversation.messages.back().text;
        service.complete({.prompts = {service.encode_prompt({&prompt, 1})},
                          .response_format = chat.output_options.response_format,
                          .settings = chat.settings},
                         response.make_callbacks());
    } else {
        response.enable_context(chat.conversation);
        chat_with_truncation(service, request, chat, response.make_callbacks());
    }
    return response.serialize_body();
}

std::string serialize_failure(const Failure& failure) {
    return dump_json({{"error", failure.message}});
}

}  // namespace runnel::ollama
