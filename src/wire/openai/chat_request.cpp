#include <nlohmann/json.hpp>

#include "wire/conversation_builder.h"
#include "wire/openai/logprobs_json.h"
#include "wire/openai/requests.h"

namespace runnel::openai {
namespace {

constexpr size_t max_template_kwargs = 256;

/// Validates a tool definition or tool call and returns its function name.
std::string read_function_name(const JsonNode& object) {
    object["type"].check_value(!object["type"] || object["type"] == "function", "\"function\"");
    object["function"].check_value(object["function"].is_object(), "an object");
    return require_nonempty_string(object["function"]["name"]);
}

Role read_role(const JsonNode& role) {
    if (role == "system" || role == "developer") return Role::System;
    if (role == "tool" || role == "function") return Role::Tool;
    role.check_value(role == "user" || role == "assistant", "system, developer, user, assistant or tool");
    return role == "user" ? Role::User : Role::Assistant;
}

ImageInput read_image(const JsonNode& image) {
    if (image.is_string()) return {.url = image.as<std::string>(), .field_name = image.get_name()};
    image.check_value(image.is_object(), "an object");
    return {.url = require_nonempty_string(image["url"]),
            .low_detail = image["detail"].value_or<std::string>("") == "low",
            .field_name = image.get_name()};
}

void read_content_part(const JsonNode& part, bool supports_images, Message& message) {
    const JsonNode type = part["type"];
    if (type == "image_url") {
        if (!supports_images) return omit_image(part.get_name(), message);
        return add_image(read_image(part["image_url"]), supports_images, message);
    }
    if (type == "tool_reference" && message.role == Role::Tool)
        return add_tool_reference(require_nonempty_string(part["name"]), message);
    for (const char* modality : {"video", "audio"}) {
        if (type.is_string() && type.as<std::string>().contains(modality)) {
            throw_error("{} must be text or image_url: {} input is not supported", type.get_name(), modality);
        }
    }
    type.check_value(type == "text" || type == "refusal", "text or image_url");
    add_text(part[type.as<std::string>()].as<std::string>(), message);
}

Message read_message(const JsonNode& raw_json, bool supports_images) {
    Message message{.role = read_role(raw_json["role"]),
                    .call_id = read_optional_id(raw_json["tool_call_id"]),
                    .raw_json = raw_json.get_json()};
    read_content(raw_json["content"], message,
                 [&](const JsonNode& part) { read_content_part(part, supports_images, message); });
    raw_json["images"].check_value(is_empty_field(raw_json["images"]), "omitted; use image_url parts in content");
    if (message.role == Role::Tool && raw_json["is_error"].value_or(false)) prepend_text("Error: ", message);
    if (message.role != Role::Assistant) return message;
    for (const char* key : {"reasoning_content", "reasoning", "thinking"}) {
        if (message.reasoning.empty()) message.reasoning = raw_json[key].value_or<std::string>("");
    }
    for (const JsonNode& call : read_object_array(raw_json["tool_calls"])) {
        const JsonNode arguments = call.find("function").find("arguments");
        message.calls.push_back(make_tool_call(call["id"], read_function_name(call), arguments));
        message.calls.back().raw_json = call.get_json();
    }
    return message;
}

void read_reasoning(const JsonNode& request, ChatRequest& chat) {
    if (const JsonNode format = request["reasoning_format"]) {
        const std::optional<ReasoningFormat> parsed = find_reasoning_format(format.as<std::string>());
        format.check_value(parsed.has_value(), "auto, none, deepseek or deepseek-legacy");
        chat.reasoning_format = *parsed;
    }
    bool& is_enabled = chat.conversation.enable_reasoning;
    is_enabled = request["enable_thinking"].value_or(is_enabled);
    is_enabled = request["chat_template_kwargs"]["enable_thinking"].value_or(is_enabled);
    if (const JsonNode effort = select_present({request["reasoning_effort"], request["reasoning"].find("effort")})) {
        if (effort.as<std::string>() == "none") is_enabled = false;
        chat.conversation.variables.emplace_back("reasoning_effort", effort.get_json());
    }
    chat.include_reasoning = request["include_reasoning"].value_or(true);
    for (const char* name : {"thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"}) {
        if (const int budget = request[name].get_integer_or(-1, -1); budget >= 0)
            chat.output_options.reasoning_budget = budget;
    }
}

}  // namespace

void read_prompt_fields(const JsonNode& request, bool supports_images, ChatRequest& chat) {
    Conversation& conversation = chat.conversation;
    read_reasoning(request, chat);
    if (const Json* kwargs = request["chat_template_kwargs"].get_json()) {
        if (kwargs->size() > max_template_kwargs) {
            throw_error("chat_template_kwargs may have at most {} keys, not {}", max_template_kwargs, kwargs->size());
        }
        for (const auto& item : kwargs->items()) conversation.variables.emplace_back(item.key(), &item.value());
    }
    conversation.add_generation_prompt = request["add_generation_prompt"].value_or(true);
    conversation.prefill =
        request["continue_final_message"].value_or(conversation.prefill && conversation.add_generation_prompt);
    const std::vector<JsonNode> messages = read_object_array(require_field(request["messages"]));
    charge_memory(messages.size() * sizeof(Message));
    conversation.messages.reserve(messages.size());
    for (const JsonNode& message : messages) conversation.messages.push_back(read_message(message, supports_images));
    check_omitted_attachments(conversation);
    for (const JsonNode& tool : read_object_array(request["tools"])) {
        read_function_name(tool);
        conversation.tools.push_back(tool.get_json());
    }
}

ChatRequest read_chat_request(const Service& service, const JsonNode& request) {
    ChatRequest chat = service.make_default_chat();
    read_settings(service, request, chat.settings);
    for (const char* name : {"echo", "add_special_tokens"}) {
        if (request[name] && *request[name].get_json() == true) throw_error("{} is not supported in a chat", name);
    }
    const int top_logprobs = request["top_logprobs"].get_integer_or(0, 0, max_chat_top_logprobs);
    if (request["logprobs"].value_or(false)) chat.settings.top_logprobs = top_logprobs;
    if (request["top_logprobs"] && !chat.settings.top_logprobs) throw_error("top_logprobs requires logprobs: true");
    chat.settings.prompt_logprobs = read_prompt_logprobs(request, chat.settings.stream, max_chat_top_logprobs);
    read_prompt_fields(request, service.get_info().vision.has_value(), chat);
    for (const JsonNode& tool : request["tools"].get_items()) {
        const JsonNode is_deferred = select_present({tool["defer_loading"], tool["function"]["defer_loading"]});
        if (is_deferred.value_or(false) && !service.get_chat_template().get_capabilities().defers_tools)
            throw_error("{} is not supported by the model's chat template", is_deferred.get_name());
    }
    read_output_options(request, chat.output_options);
    chat.output_options.streams_calls = request["tool_stream"].value_or(service.get_options().tool_stream);
    return chat;
}

}  // namespace runnel::openai
