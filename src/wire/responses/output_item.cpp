#include "wire/responses/output_item.h"

#include <format>
#include <ranges>

#include <nlohmann/json.hpp>

#include "chat/call_literals.h"
#include "wire/openai/logprobs_json.h"
#include "wire/random_id.h"

namespace runnel::responses {

OutputItem::OutputItem(const ContentBlock& block, const ToolRegistry& tools, const Tokenizer& tokenizer)
    : block_(block),
      tokenizer_(tokenizer),
      tool_(tools.find_tool(block.tool_name)),
      id_(make_random_id(get_names().id_prefix)),
      call_id_(make_random_id("call_")) {}

const OutputItem::ProtocolNames& OutputItem::get_names() const {
    static constexpr ProtocolNames reasoning{"reasoning", "rs_", "text", "reasoning_text"};
    static constexpr ProtocolNames message{"message", "msg_", "text", "output_text"};
    static constexpr ProtocolNames function{"function_call", "fc_", "arguments", "function_call_arguments"};
    static constexpr ProtocolNames custom{"custom_tool_call", "ctc_", "input", "custom_tool_call_input"};
    static constexpr ProtocolNames search{"tool_search_call", "tsc_", "arguments", nullptr};
    if (tool_.client_name.is_search) return search;
    if (block_.kind == ContentBlock::Kind::ToolCall) return tool_.is_custom ? custom : function;
    return block_.kind == ContentBlock::Kind::Text ? message : reasoning;
}

std::string_view OutputItem::take_new_text() {
    if (tool_.is_custom && block_.is_incomplete) decode_partial_input();
    const std::string_view text = get_text();
    return text.substr(std::min(std::exchange(taken_bytes_, text.size()), text.size()));
}

/// Decodes a custom tool's input so far, except the last two bytes, which may be the closing quote and brace.
void OutputItem::decode_partial_input() {
    const std::string_view json = block_.text;
    const std::string prefix = std::format(R"({{"{}":")", custom_argument_name);
    constexpr std::string_view suffix = R"("})";
    if (!json.starts_with(prefix) || json.size() < prefix.size() + suffix.size()) return;
    auto remaining = json.substr(0, json.size() - suffix.size()).substr(prefix.size() + decoded_json_bytes_);
    append_charged(custom_input_, call_literals::unescape_prefix(remaining, true));
    decoded_json_bytes_ = remaining.data() - json.data() - prefix.size();
}

void OutputItem::finalize() {
    if (!tool_.is_custom || block_.is_incomplete) return;
    // An unconstrained call may have any arguments.
    const Json arguments = Json::parse(block_.text, nullptr, false);
    const JsonNode input = JsonNode(&arguments, "").find(custom_argument_name);
    custom_input_ = input.is_string() ? input.as<std::string>() : block_.text;
}

void OutputItem::write_item(JsonWriter& out, std::string_view status) const {
    Json item = {{"type", get_names().type}, {"id", id_}, {"status", status}};
    if (tool_.client_name.is_search || block_.kind == ContentBlock::Kind::ToolCall) item["call_id"] = call_id_;
    if (tool_.client_name.is_search) {
        item["execution"] = "client";
        out.begin_object(item, "arguments");
        out.write_raw(get_text().empty() || block_.is_incomplete ? "{}" : get_text());
        return out.end_object();
    }
    if (block_.kind == ContentBlock::Kind::ToolCall) {
        item["name"] = tool_.client_name.name;
        if (!tool_.client_name.namespace_name.empty()) item["namespace"] = tool_.client_name.namespace_name;
        item[get_names().text_key] = get_text();
        return out.write_value(item);
    }
    if (block_.kind == ContentBlock::Kind::Text) {
        item["role"] = "assistant";
    } else {
        item["summary"] = Json::array();
    }
    out.begin_object(item, "content");
    out.write_array(std::views::iota(0, get_text().empty() ? 0 : 1), [&](int /*index*/) { write_content_part(out); });
    out.end_object();
}

void OutputItem::write_content_part(JsonWriter& out) const {
    if (block_.kind == ContentBlock::Kind::Reasoning)
        return out.write_value({{"type", "reasoning_text"}, {"text", get_text()}});
    out.begin_object({{"type", "output_text"}, {"text", get_text()}, {"annotations", Json::array()}}, "logprobs");
    openai::write_logprobs(out, tokenizer_, tokens_);
    out.end_object();
}

}  // namespace runnel::responses
