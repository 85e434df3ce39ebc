#include "wire/conversation_builder.h"

#include <format>
#include <ranges>

#include <nlohmann/json.hpp>

#include "base/request_memory.h"
#include "wire/routes.h"

namespace runnel {
namespace {

void add_result_part(ToolResultPart part, Message& message) {
    if (message.role != Role::Tool) return;
    charge_memory(2 * sizeof part + part.tool_name.size());
    message.parts.push_back(std::move(part));
}

}  // namespace

Message& add_message(Role role, Conversation& conversation) {
    charge_memory(2 * sizeof(Message));
    return conversation.messages.emplace_back(Message{role});
}

Message& get_or_add_assistant_message(Conversation& conversation) {
    std::vector<Message>& messages = conversation.messages;
    const bool is_assistant = !messages.empty() && messages.back().role == Role::Assistant;
    return is_assistant ? messages.back() : add_message(Role::Assistant, conversation);
}

void add_text(std::string_view text, Message& message) {
    message.text += text;
    add_result_part({ToolResultPart::Kind::Text, text.size()}, message);
}

void prepend_text(std::string_view text, Message& message) {
    message.text.insert(0, text);
    for (ImageInput& image : message.images) image.offset += text.size();
    std::vector<ToolResultPart>& parts = message.parts;
    if (parts.empty()) return;
    if (parts.front().kind != ToolResultPart::Kind::Text) parts.emplace(parts.begin());
    parts.front().text_bytes += text.size();
}

void add_image(ImageInput image, bool supports_images, Message& message) {
    if (!supports_images) return omit_image(image.field_name, message);
    image.offset = message.text.size();
    message.images.push_back(std::move(image));
    add_result_part({ToolResultPart::Kind::Image}, message);
}

void add_tool_reference(std::string tool_name, Message& message) {
    add_result_part({.kind = ToolResultPart::Kind::ToolReference, .tool_name = std::move(tool_name)}, message);
}

void omit_attachment(std::string_view note, const std::string& error, Message& message) {
    charge_memory(2 * note.size() + error.size());
    add_text(note, message);
    if (message.attachment_error.empty()) message.attachment_error = error;
}

void omit_image(std::string_view field, Message& message) {
    omit_attachment("[A picture was left out: this model cannot see.]", format_no_vision_error(field), message);
}

void check_omitted_attachments(const Conversation& conversation) {
    bool is_latest_turn = true;
    for (const Message& message : conversation.messages | std::views::reverse) {
        const bool is_required = message.role == Role::System || (message.role == Role::User && is_latest_turn);
        if (is_required && !message.attachment_error.empty()) throw_error("{}", message.attachment_error);
        if (message.role == Role::User || message.role == Role::Tool) is_latest_turn = false;
    }
}

void reject_chat_completion_fields(const JsonNode& request) {
    for (const char* name : {"add_generation_prompt", "chat_template_kwargs", "continue_final_message",
                             "enable_thinking", "include_reasoning", "reasoning_budget_tokens", "reasoning_effort",
                             "thinking_budget_tokens", "thinking_token_budget"}) {
        if (request[name] && !request[name].get_json()->empty())
            throw_error("{} is supported only by /v1/chat/completions", name);
    }
}

void read_content(const JsonNode& content, Message& message, const std::function<void(const JsonNode&)>& read_part) {
    if (content.is_string()) {
        auto text = content.as<std::string>();
        message.text = message.text.empty() ? std::move(text) : std::move(message.text) + text;
        return;
    }
    content.check_value(!content || content.is_array(), "a string, an array of parts or null");
    for (const JsonNode& part : read_object_array(content)) read_part(part);
}

ToolCall make_tool_call(const JsonNode& id, std::string name, const JsonNode& arguments) {
    ToolCall call{.id = read_optional_id(id), .name = std::move(name)};
    if (arguments) {
        call.arguments = arguments.is_string() ? arguments.as<std::string>() : dump_json(*arguments.get_json());
        call.arguments_field = arguments.get_name();
    }
    charge_memory(2 * sizeof call + call.arguments.size());
    return call;
}

void check_tool_count(size_t count) {
    constexpr size_t max_tools = 16384;
    if (count > max_tools) throw_error("tools may have at most {} entries, not {}", max_tools, count);
}

JsonStorage::JsonStorage() : values_(std::make_unique<std::deque<Json>>()) {}

JsonStorage::~JsonStorage() {
    for (Json& value : *values_) clear_recursively(value);
}

const Json& JsonStorage::parse(std::string_view text) {
    return values_->emplace_back(parse_json(text, "the request", {max_request_values}));
}

const Json& JsonStorage::define_tool(const JsonNode& tool, std::string_view schema_key, const Json& overrides,
                                     bool is_deferred) {
    std::vector<std::pair<std::string, const Json*>> members;
    for (const auto& [key, value] : tool.get_json()->get_ref<const Json::object_t&>()) {
        const bool is_copied = key == "name" || key == "description" || key == schema_key || key == "strict";
        if (is_copied && !value.is_null()) members.emplace_back(key == schema_key ? "parameters" : key, &value);
    }
    for (const auto& [key, value] : overrides.get_ref<const Json::object_t&>()) {
        const auto it = std::ranges::find(members, key, [](const auto& member) { return member.first; });
        (it != members.end() ? *it : members.emplace_back(key, nullptr)).second = &value;
    }
    std::string text;
    for (const auto& [key, value] : members)
        text += std::format(R"({}"{}":{})", text.empty() ? "" : ",", key, dump_json(*value));
    return parse(R"({"type":"function","function":{)" + text + (is_deferred ? R"(},"defer_loading":true})" : "}}"));
}

}  // namespace runnel
