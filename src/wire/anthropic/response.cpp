#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "wire/anthropic/handlers.h"
#include "wire/anthropic/request.h"
#include "wire/content_blocks.h"
#include "wire/openai/handlers.h"
#include "wire/random_id.h"

namespace runnel::anthropic {
namespace {

using Kind = ContentBlock::Kind;

/// Clients sum the three input counts, so input_tokens excludes cached tokens.
Json serialize_usage(const GenerationCounts& usage) {
    return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
            {"cache_read_input_tokens", usage.cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"output_tokens", usage.generated_tokens}};
}

void write_block(JsonWriter& out, const ContentBlock& block) {
    if (block.kind == Kind::Text) return out.write_value({{"type", "text"}, {"text", block.text}});
    if (block.kind == Kind::Reasoning)
        return out.write_value({{"type", "thinking"}, {"thinking", block.text}, {"signature", ""}});
    out.begin_object({{"type", "tool_use"}, {"id", make_random_id("toolu_")}, {"name", block.tool_name}}, "input");
    out.write_raw(block.text.empty() ? "{}" : block.text);
    out.end_object();
}

/// Accumulates a message and, when streaming, sends its events.
class MessageResponse final : ContentBlockBuilder {
public:
    MessageResponse(const Service& service, const ResponseWriter& writer, bool is_streaming)
        : model_(service.get_name()), writer_(writer), is_streaming_(is_streaming) {}

    bool consume_event(const OutputEvent& event) {
        const bool is_first = start_message(event.usage);
        usage_ = event.usage;
        ContentBlockBuilder::consume_delta(event.delta);
        if (event.finish_reason) {
            close_block();
            stop_fields_["stop_reason"] = get_stop_reason(*event.finish_reason);
            if (stop_fields_["stop_reason"] == "stop_sequence") stop_fields_["stop_sequence"] = event.stop_string;
            send_event("message_delta", {{"delta", stop_fields_}, {"usage", serialize_usage(usage_)}});
            send_event("message_stop", Json::object());
        }
        return is_first || !event.delta.empty();
    }

    void send_keep_alive(const GenerationCounts& usage) {
        start_message(usage);
        send_event("ping", Json::object());
    }

    void write_message(JsonWriter& out) const {
        out.begin_object({{"id", id_}, {"type", "message"}, {"role", "assistant"}, {"model", model_}}, "content");
        out.write_array(get_blocks(), [&out](const ContentBlock& block) { write_block(out, block); });
        out.write_key("usage");
        out.write_value(serialize_usage(usage_));
        out.end_object(stop_fields_);
    }

private:
    /// Sends message_start once. Before prefill, `usage` has no cached tokens; message_delta corrects that.
    bool start_message(const GenerationCounts& usage) {
        if (std::exchange(has_started_, true)) return false;
        usage_ = usage;
        send_event("message_start", {}, "message", [this](JsonWriter& out) { write_message(out); });
        return true;
    }

    std::string_view get_stop_reason(FinishReason reason) const {
        if (reason == FinishReason::Cancelled) return "cancelled";
        if (reason == FinishReason::ContextFull) return "model_context_window_exceeded";
        if (reason == FinishReason::Length || std::ranges::any_of(get_blocks(), &ContentBlock::is_incomplete))
            return "max_tokens";
        if (std::ranges::contains(get_blocks(), Kind::ToolCall, &ContentBlock::kind)) return "tool_use";
        return reason == FinishReason::Stopped ? "stop_sequence" : "end_turn";
    }

    Json make_index_field() const { return {{"index", get_blocks().size() - 1}}; }

    void on_block_start() override {
        send_event("content_block_start", make_index_field(), "content_block",
                   [this](JsonWriter& out) { write_block(out, get_blocks().back()); });
    }

    void on_block_delta(std::string_view fragment) override {
        const Kind kind = get_blocks().back().kind;
        const auto [type, key] = kind == Kind::Reasoning ? std::pair("thinking_delta", "thinking")
                                 : kind == Kind::Text    ? std::pair("text_delta", "text")
                                                         : std::pair("input_json_delta", "partial_json");
        send_event("content_block_delta", make_index_field(), "delta",
                   [&](JsonWriter& out) { out.write_value({{"type", type}, {key, fragment}}); });
    }

    void on_block_end() override { send_event("content_block_stop", make_index_field()); }

    void send_event(std::string_view type, const Json& members, std::string_view key, const ValueWriter& write) const {
        if (is_streaming_) writer_.send_event({{"type", type}}, key, write, members);
    }

    void send_event(std::string_view type, const Json& members) const {
        Json event = {{"type", type}};
        event.update(members);
        if (is_streaming_) writer_.on_chunk(dump_json(event), type);
    }

    const std::string id_ = make_random_id("msg_");
    const std::string& model_;
    const ResponseWriter& writer_;
    bool is_streaming_;
    bool has_started_ = false;
    GenerationCounts usage_;
    Json stop_fields_ = {{"stop_reason", nullptr}, {"stop_sequence", nullptr}};
};

std::string_view get_error_type(int status) {
    if (status == 413) return "request_too_large";
    if (status == 503) return "overloaded_error";
    return status < 500 ? openai::get_error_type(status) : "api_error";
}

}  // namespace

std::string handle_messages(const Service& service, const JsonNode& raw_json, const ResponseWriter& writer) {
    const MessagesRequest request(service, raw_json);
    const bool is_streaming = request.get_chat().settings.stream;
    MessageResponse response(service, writer, is_streaming);
    const auto on_event = [&response](const OutputEvent& event) { return response.consume_event(event); };
    const auto send_keep_alive = [&response](const GenerationCounts& usage) { response.send_keep_alive(usage); };
    service.chat(request.get_chat(), writer.make_callbacks(is_streaming, on_event, send_keep_alive));
    if (is_streaming) return "";
    JsonWriter out(writer.on_part);
    response.write_message(out);
    return out.take_text();
}

std::string handle_count_tokens(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const MessagesRequest messages(service, request);
    return dump_json({{"input_tokens", service.count_tokens(messages.get_chat(), writer.make_callbacks(false, {}))}});
}

std::string serialize_failure(const Failure& failure) {
    // Clients compact the conversation when they match this text. A prompt must leave space for one output token.
    std::string message = failure.message;
    if (const auto& overflow = failure.context_overflow) {
        const auto max_tokens = std::min(overflow->context_length, overflow->prompt_tokens - 1);
        message = std::format("prompt is too long: {} tokens > {} maximum", overflow->prompt_tokens, max_tokens);
    }
    return dump_json({{"type", "error"}, {"error", {{"type", get_error_type(failure.status)}, {"message", message}}}});
}

}  // namespace runnel::anthropic
