#include <ctime>
#include <format>

#include <nlohmann/json.hpp>

#include "wire/openai/handlers.h"
#include "wire/openai/logprobs_json.h"
#include "wire/random_id.h"
#include "wire/responses/handlers.h"
#include "wire/responses/output_item.h"
#include "wire/responses/request.h"

namespace runnel::responses {
namespace {

using Kind = ContentBlock::Kind;

/// Codex compacts a conversation only on the code context_length_exceeded.
std::string_view get_error_code(const Failure& failure) {
    if (failure.context_overflow) return "context_length_exceeded";
    return failure.status == 429 ? "rate_limit_exceeded" : failure.status < 500 ? "invalid_prompt" : "server_error";
}

/// Accumulates a response and, when streaming, sends its events.
class Response final : ContentBlockBuilder {
public:
    Response(const Service& service, const JsonNode& raw_json, const ResponseRequest& request,
             const ResponseWriter& writer)
        : service_(service), raw_json_(raw_json), request_(request), writer_(writer) {}

    bool consume_event(const OutputEvent& event) {
        const int64_t old_sequence = sequence_number_;
        usage_ = event.usage;
        send_start_events();
        record_tokens(event);
        ContentBlockBuilder::consume_delta(event.delta);
        if (event.finish_reason) finish_response(*event.finish_reason);
        return sequence_number_ > old_sequence;
    }

    /// Sends an event, because SSE comments do not reset Codex's idle timeout.
    void send_keep_alive() { sequence_number_ == 0 ? send_start_events() : send_response("in_progress"); }

    void send_failure(const Failure& failure) {
        if (sequence_number_ == 0) return;
        status_ = "failed";
        error_ = {{"code", get_error_code(failure)}, {"message", failure.message}};
        send_response("failed");
    }

    void write_response(JsonWriter& out) const {
        const bool has_finished = status_ != "in_progress";
        const auto echo_field = [&](const char* name, const char* fallback) {
            out.write_key(name);
            out.write_raw(raw_json_[name] ? dump_json(*raw_json_[name].get_json()) : fallback);
        };
        const Json details = status_ == "incomplete" ? Json{{"reason", "max_output_tokens"}} : Json();
        out.begin_object({{"id", id_},
                          {"object", "response"},
                          {"created_at", created_time_},
                          {"status", status_},
                          {"model", service_.get_name()},
                          {"error", error_},
                          {"incomplete_details", details},
                          {"store", is_stored_}},
                         "output");
        out.write_array(std::span(done_items_).first(has_finished ? done_items_.size() : 0),
                        [&out](const auto& item) { out.write_raw(item.second); });
        echo_field("previous_response_id", "null");
        echo_field("parallel_tool_calls", "true");
        echo_field("tool_choice", R"("auto")");
        echo_field("tools", "[]");
        out.end_object({{"usage", has_finished ? serialize_usage() : Json()}});
    }

private:
    void send_start_events() {
        if (sequence_number_ > 0) return;
        send_response("created");
        send_response("in_progress");
    }

    void record_tokens(const OutputEvent& event) {
        const int previous_count = event.counts.generated_tokens - static_cast<int>(event.tokens.size());
        if (event.reasoning_token_count > 0) reasoning_token_count_ = previous_count + event.reasoning_token_count;
        if (!request_.get_chat().settings.top_logprobs) return;
        if (event.reasoning_token_count > 0) pending_tokens_.clear();
        for (const GeneratedToken& token : std::span(event.tokens).subspan(event.reasoning_token_count)) {
            charge_memory(2 * sizeof token + token.alternatives.size() * sizeof(TokenLogprob));
            if (!openai::get_token_bytes(service_.get_tokenizer(), token.token).empty())
                pending_tokens_.push_back(token);
        }
    }

    void finish_response(FinishReason reason) {
        const bool is_call_truncated = !get_blocks().empty() && get_blocks().back().is_incomplete;
        status_ = reason == FinishReason::Cancelled              ? "cancelled"
                  : is_length_limit(reason) || is_call_truncated ? "incomplete"
                                                                 : "completed";
        close_block();
        is_stored_ = is_stored_ && reason != FinishReason::Cancelled &&
                     request_.get_stored_items().store_response(id_, done_items_);
        send_response(status_ == "completed" ? "completed" : "incomplete");
    }

    bool is_current_block(Kind kind) const { return get_blocks().back().kind == kind; }

    void on_block_start() override {
        item_.emplace(get_blocks().back(), request_.get_tools(), service_.get_tokenizer());
        send_event("output_item.added", {{"output_index", done_items_.size()}}, "item",
                   [this](JsonWriter& out) { item_->write_item(out, "in_progress"); });
        if (is_current_block(Kind::Text)) send_part("content_part.added");
    }

    void on_block_delta(std::string_view /*fragment*/) override {
        const std::vector<GeneratedToken> tokens = std::exchange(pending_tokens_, {});
        if (is_current_block(Kind::Text)) item_->add_tokens(tokens);
        send_delta(tokens);
    }

    void on_block_end() override {
        item_->finalize();
        send_delta({});
        send_text("done", item_->get_names().text_key, item_->get_text(), item_->get_tokens());
        if (is_current_block(Kind::Text)) send_part("content_part.done");
        const bool is_truncated = is_current_block(Kind::ToolCall) ? get_blocks().back().is_incomplete
                                                                   : status_ != "in_progress" && status_ != "completed";
        done_items_.emplace_back(item_->get_id(), serialize_item(is_truncated ? "incomplete" : "completed"));
        const std::string& item = done_items_.back().second;
        charge_memory(item.capacity());
        send_event("output_item.done", {{"output_index", done_items_.size() - 1}}, "item",
                   [&](JsonWriter& out) { out.write_raw(item); });
    }

    std::string serialize_item(std::string_view status) const {
        JsonWriter out;
        item_->write_item(out, status);
        return out.take_text();
    }

    Json serialize_usage() const {
        return {{"input_tokens", usage_.prompt_tokens},
                {"input_tokens_details", {{"cached_tokens", usage_.cached_tokens}, {"cache_write_tokens", 0}}},
                {"output_tokens", usage_.generated_tokens},
                {"output_tokens_details", {{"reasoning_tokens", reasoning_token_count_}}},
                {"total_tokens", usage_.prompt_tokens + usage_.generated_tokens}};
    }

    void send_event(std::string_view name, const Json& members, std::string_view key, const ValueWriter& write_value) {
        if (!request_.is_streaming()) return;
        const std::string type = std::format("response.{}", name);
        writer_.send_event({{"type", type}, {"sequence_number", sequence_number_++}}, key, write_value, members);
    }

    void send_response(std::string_view name) {
        send_event(name, {}, "response", [this](JsonWriter& out) { write_response(out); });
    }

    Json make_item_fields() const {
        Json fields = {{"item_id", item_->get_id()}, {"output_index", done_items_.size()}};
        if (!is_current_block(Kind::ToolCall)) fields["content_index"] = 0;
        return fields;
    }

    void send_part(std::string_view name) {
        send_event(name, make_item_fields(), "part", [this](JsonWriter& out) { item_->write_content_part(out); });
    }

    void send_delta(std::span<const GeneratedToken> tokens) {
        if (const auto text = item_->take_new_text(); !text.empty()) send_text("delta", "delta", text, tokens);
    }

    void send_text(std::string_view stage, std::string_view key, std::string_view text,
                   std::span<const GeneratedToken> tokens) {
        if (item_->get_names().text_event == nullptr) return;
        Json members = make_item_fields();
        if (is_current_block(Kind::ToolCall) && stage == "done") members["name"] = item_->get_tool_name();
        send_event(std::format("{}.{}", item_->get_names().text_event, stage), members, key, [&](JsonWriter& out) {
            out.write_long_string(text);
            if (!is_current_block(Kind::Text)) return;
            out.write_key("logprobs");
            openai::write_logprobs(out, service_.get_tokenizer(), tokens);
        });
    }

    const Service& service_;
    const JsonNode& raw_json_;
    const ResponseRequest& request_;
    const ResponseWriter& writer_;
    const std::string id_ = make_random_id("resp_");
    const std::time_t created_time_ = std::time(nullptr);
    std::string_view status_ = "in_progress";
    bool is_stored_ = request_.is_stored();
    Json error_;
    GenerationCounts usage_;
    int reasoning_token_count_ = 0;
    int64_t sequence_number_ = 0;
    std::vector<GeneratedToken> pending_tokens_;                   ///< tokens whose text is still buffered
    std::optional<OutputItem> item_;                               ///< the item of the last block
    std::vector<std::pair<std::string, std::string>> done_items_;  ///< ID and JSON of each finished item
};

}  // namespace

std::string handle_responses(const Service& service, const JsonNode& raw_json, const ResponseWriter& writer) {
    const ResponseRequest request(service, raw_json, writer);
    Response response(service, raw_json, request, writer);
    const auto on_event = [&response](const OutputEvent& event) { return response.consume_event(event); };
    const auto send_keep_alive = [&response](const GenerationCounts& /*usage*/) { response.send_keep_alive(); };
    try {
        service.chat(request.get_chat(), writer.make_callbacks(request.is_streaming(), on_event, send_keep_alive));
    } catch (const std::exception& error) {
        response.send_failure(describe_failure(error));
        throw;
    }
    if (request.is_streaming()) return "";
    JsonWriter out(writer.on_part);
    response.write_response(out);
    return out.take_text();
}

std::string handle_count_tokens(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    return openai::serialize_token_count(
        service.count_tokens(ResponseRequest(service, request, writer).get_chat(), writer.make_callbacks(false, {})));
}

std::string serialize_failure(const Failure& failure) {
    return dump_json({{"error",
                       {{"message", openai::format_chat_error(failure)},
                        {"type", openai::get_error_type(failure.status)},
                        {"param", failure.context_overflow ? Json("input") : Json()},
                        {"code", failure.context_overflow ? Json(get_error_code(failure)) : Json()}}}});
}

}  // namespace runnel::responses
