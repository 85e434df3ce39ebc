#include "wire/ollama/request.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "wire/conversation_builder.h"
#include "wire/ollama/context.h"

namespace runnel::ollama {
namespace {

ChatRequest read_generation_fields(const Service& service, const JsonNode& request) {
    reject_chat_completion_fields(request);
    const JsonNode options = request["options"];
    ChatRequest chat = read_single_choice_chat(service, request, options);
    GenerationSettings& settings = chat.settings;
    if (const int limit = options["num_predict"].get_integer_or(-1, -2); limit > 0) settings.max_tokens = limit;
    settings.stream = request["stream"].value_or(true);
    if (request["logprobs"].value_or(false))
        settings.top_logprobs = request["top_logprobs"].get_integer_or(0, 0, max_chat_top_logprobs);

    if (const JsonNode think = request["think"]) {
        chat.conversation.enable_reasoning = think.is_string() ? think != "none" : think.as<bool>();
    }
    chat.output_options.response_format = read_output_format(request, options);
    return chat;
}

/// Adds the images before the text.
void add_content(const Service& service, const JsonNode& text, const JsonNode& images, Message& message) {
    const bool supports_images = service.get_info().vision.has_value();
    for (const JsonNode& image : images.get_items())
        add_image({.url = require_nonempty_string(image), .field_name = image.get_name()}, supports_images, message);
    add_text(text.value_or<std::string>(""), message);
}

Role read_role(const JsonNode& field) {
    const std::string role = to_lower(field.value_or<std::string>(""));
    if (role == "system" || role == "tool") return role == "tool" ? Role::Tool : Role::System;
    field.check_value(role == "user" || role == "assistant", "system, user, assistant or tool");
    return role == "user" ? Role::User : Role::Assistant;
}

}  // namespace

ChatRequest read_chat_request(const Service& service, const JsonNode& request) {
    ChatRequest chat = read_generation_fields(service, request);
    Conversation& conversation = chat.conversation;
    for (const JsonNode& raw_json : read_object_array(request["messages"])) {
        Message& message = add_message(read_role(raw_json["role"]), conversation);
        add_content(service, raw_json["content"], raw_json["images"], message);
        message.call_id = read_optional_id(raw_json["tool_call_id"]);
        if (message.role != Role::Assistant) continue;
        message.reasoning = raw_json["thinking"].value_or<std::string>("");
        for (const JsonNode& call : read_object_array(raw_json["tool_calls"])) {
            const std::string name = require_nonempty_string(call["function"]["name"]);
            message.calls.push_back(make_tool_call(call["id"], name, call["function"]["arguments"]));
        }
    }
    check_omitted_attachments(conversation);
    for (const JsonNode& tool : read_object_array(request["tools"])) {
        chat.output_options.tools.push_back(read_tool_schema(tool["function"]));
        chat.output_options.tools.back().strict |= is_strict(tool);
        conversation.tools.push_back(tool.get_json());
    }
    return chat;
}

ChatRequest read_generate_request(const Service& service, const JsonNode& request) {
    for (const char* name : {"suffix", "template", "tools"}) {
        if (!is_empty_field(request[name])) throw_error("{} is not supported", name);
    }
    const bool is_raw = request["raw"].value_or(false);
    for (const char* name : {"context", "images", "system"}) {
        if (is_raw && !is_empty_field(request[name])) throw_error("{} is not supported with raw", name);
    }
    ChatRequest chat = read_generation_fields(service, request);
    if (is_empty_field(request["prompt"]) && is_empty_field(request["images"])) return chat;
    if (!is_empty_field(request["context"])) read_context(service, request["context"], chat.conversation);
    if (!is_empty_field(request["system"])) {
        std::vector<Message>& messages = chat.conversation.messages;
        if (messages.empty() || messages[0].role != Role::System) messages.insert(messages.begin(), {Role::System});
        messages[0].text = request["system"].as<std::string>();
    }
    add_content(service, request["prompt"], request["images"], add_message(Role::User, chat.conversation));
    check_omitted_attachments(chat.conversation);
    return chat;
}

}  // namespace runnel::ollama
