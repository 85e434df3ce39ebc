// Handlers for /v1/chat/completions.
#include <algorithm>
#include <utility>

#include "wire/openai/handlers.h"
#include "wire/openai/logprobs_json.h"
#include "wire/openai/response_envelope.h"
#include "wire/random_id.h"

namespace runnel::openai {
namespace {

Json serialize_tool_call(const ToolCallDelta& call, Json json = {}) {
    json["id"] = make_random_id("call_");
    json["type"] = "function";
    json["function"] = {{"name", call.name}, {"arguments", call.arguments}};
    return json;
}

/// Writes an element of `choices` with `body` under `key`. `tokens` is null if there are no logprobs to write.
void write_choice(JsonWriter& out, const Tokenizer& tokenizer, size_t index, const char* key, Json body, Json reason,
                  const std::vector<GeneratedToken>* tokens) {
    out.begin_object({{"index", index}, {key, std::move(body)}, {"finish_reason", std::move(reason)}}, "logprobs");
    if (tokens != nullptr) {
        out.begin_object({}, "content");
        write_logprobs(out, tokenizer, *tokens);
        out.end_object();
    } else {
        out.write_value(nullptr);
    }
    out.end_object();
}

Json serialize_message(const OutputDelta& delta) {
    Json message = {{"role", "assistant"}, {"content", delta.content}};
    if (delta.content.empty() && !delta.calls.empty()) message["content"] = nullptr;
    if (!delta.reasoning.empty()) message["reasoning_content"] = delta.reasoning;
    for (const ToolCallDelta& call : delta.calls) message["tool_calls"].push_back(serialize_tool_call(call));
    return message;
}

/// Turns one choice's events into chunks.
class ChoiceStream {
public:
    ChoiceStream(const ResponseEnvelope& envelope, const Tokenizer& tokenizer, bool has_logprobs)
        : envelope_(envelope), tokenizer_(tokenizer), has_logprobs_(has_logprobs) {}

    /// Returns whether any chunk was sent.
    bool send_event(const OutputEvent& event) {
        const bool is_first = send_role(event);
        if (has_logprobs_) pending_tokens_.append_range(event.tokens);
        if (!event.delta.reasoning.empty()) send_delta(event, {{"reasoning_content", event.delta.reasoning}});
        if (!event.delta.content.empty()) send_delta(event, {{"content", event.delta.content}});
        for (const ToolCallDelta& call : event.delta.calls) {
            const Json json = call.is_continuation
                                  ? Json{{"index", sent_call_count_ - 1}, {"function", {{"arguments", call.arguments}}}}
                                  : serialize_tool_call(call, {{"index", sent_call_count_++}});
            send_delta(event, {{"tool_calls", Json::array({json})}});
            is_in_call_ = call.is_unfinished;
        }
        if (event.finish_reason) {
            const bool is_call_truncated = is_in_call_ && event.finish_reason != FinishReason::Cancelled;
            const FinishReason reason = is_call_truncated ? FinishReason::Length : *event.finish_reason;
            send_delta(event, Json::object(), serialize_finish_reason(reason, sent_call_count_ > 0));
        }
        has_finished_ = event.finish_reason.has_value();
        return is_first || event.finish_reason || !event.delta.empty();
    }

    /// Sends an empty delta, because many clients ignore SSE comments.
    void send_keep_alive(const OutputEvent& event) {
        if (!send_role(event)) send_delta(event, Json::object(), nullptr, false);
    }

    bool has_finished() const { return has_finished_; }

private:
    /// Sends the role chunk once, at the first token or keep-alive, so clients measure the true time to first token.
    bool send_role(const OutputEvent& event) {
        if (std::exchange(has_sent_role_, true)) return false;
        send_delta(event, {{"role", "assistant"}, {"content", nullptr}}, nullptr, false);
        return true;
    }

    void send_delta(const OutputEvent& event, Json delta, Json finish_reason = nullptr, bool has_tokens = true) {
        envelope_.send_event(event, !finish_reason.is_null(), [&](JsonWriter& out) {
            write_choice(out, tokenizer_, event.choice_index, "delta", std::move(delta), std::move(finish_reason),
                         has_logprobs_ && has_tokens ? &pending_tokens_ : nullptr);
        });
        if (has_tokens) pending_tokens_.clear();
    }

    const ResponseEnvelope& envelope_;
    const Tokenizer& tokenizer_;
    bool has_logprobs_;
    std::vector<GeneratedToken> pending_tokens_;  ///< tokens whose text is still buffered
    bool has_sent_role_ = false;
    size_t sent_call_count_ = 0;
    bool is_in_call_ = false;
    bool has_finished_ = false;
};

}  // namespace

std::string handle_chat_completion(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const ChatRequest chat = read_chat_request(service, request);
    const bool is_streaming = chat.settings.stream;
    const bool has_logprobs = chat.settings.top_logprobs.has_value();
    ResponseEnvelope envelope(service, request, writer, "chatcmpl-",
                              is_streaming ? "chat.completion.chunk" : "chat.completion");
    std::vector<ChoiceStream> choices(chat.settings.choice_count, {envelope, service.get_tokenizer(), has_logprobs});
    const auto on_event = [&](OutputEvent event) {
        if (is_streaming) return choices[event.choice_index].send_event(event);
        envelope.store_event(std::move(event));
        return false;
    };
    const auto send_keep_alive = [&choices](const GenerationCounts& usage) {
        const auto active = std::ranges::find_if_not(choices, &ChoiceStream::has_finished);
        if (active != choices.end())
            active->send_keep_alive({.choice_index = static_cast<size_t>(active - choices.begin()), .usage = usage});
    };
    service.chat(chat, writer.make_callbacks(is_streaming, on_event, send_keep_alive));
    const auto write_element = [&](JsonWriter& out, const OutputEvent& event) {
        write_choice(out, service.get_tokenizer(), event.choice_index, "message", serialize_message(event.delta),
                     serialize_finish_reason(event.finish_reason, !event.delta.calls.empty()),
                     has_logprobs ? &event.tokens : nullptr);
    };
    return envelope.serialize_body(write_element, [&](JsonWriter& out, const OutputEvent& event) {
        if (!chat.settings.prompt_logprobs) return;
        out.write_key("prompt_logprobs");
        write_prompt_logprobs(out, service.get_tokenizer(), *event.prompt_scores, *chat.settings.prompt_logprobs);
    });
}

std::string serialize_token_count(int token_count) {
    return dump_json({{"input_tokens", token_count}, {"object", "response.input_tokens"}});
}

std::string handle_count_tokens(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    return serialize_token_count(
        service.count_tokens(read_chat_request(service, request), writer.make_callbacks(false, {})));
}

}  // namespace runnel::openai
