#include "wire/responses/request.h"

#include <algorithm>

#include <nlohmann/json.hpp>

namespace runnel::responses {
namespace {

ChatRequest read_generation_fields(const Service& service, const JsonNode& request) {
    for (const char* name : {"conversation", "prompt"}) {
        if (request[name]) throw_error("{} is not supported; send the full input, or previous_response_id", name);
    }
    if (request["background"].value_or(false)) throw_error("background is not supported");
    reject_chat_completion_fields(request);

    ChatRequest chat = read_single_choice_chat(service, request);
    GenerationSettings& settings = chat.settings;
    if (const JsonNode limit = request["max_output_tokens"]) settings.max_tokens = limit.get_count(0);
    const auto is_logprobs = [](const JsonNode& name) { return name == "message.output_text.logprobs"; };
    const int top_logprobs = request["top_logprobs"].get_integer_or(0, 0, max_chat_top_logprobs);
    if (request["top_logprobs"] || std::ranges::any_of(request["include"].get_items(), is_logprobs)) {
        settings.top_logprobs = top_logprobs;
    }

    if (request["reasoning"]["effort"] == "none") chat.conversation.enable_reasoning = false;
    chat.output_options.streams_calls = settings.stream;
    chat.output_options.response_format = read_output_format(request);
    return chat;
}

std::string read_reasoning_text(const JsonNode& item) {
    std::string text;
    for (const char* key : {"content", "summary"}) {
        for (const JsonNode& part : read_object_array(item[key])) text += part["text"].value_or<std::string>("");
        if (!text.empty()) break;
    }
    return text;
}

/// Matches the items of another provider's server-side tools.
bool is_hosted_tool_item(std::string_view type) {
    return type.ends_with("_call") || type.ends_with("_output") || type.starts_with("mcp_");
}

}  // namespace

ResponseRequest::ResponseRequest(const Service& service, const JsonNode& request, const ResponseWriter& writer)
    : service_(service),
      chat_(read_generation_fields(service, request)),
      items_(service, request, writer),
      tools_(service, request, items_.get_items(), chat_),
      is_streaming_(chat_.settings.stream),
      is_stored_(request["store"].value_or(true)) {
    // Logprobs need one event per token, to tell which tokens belong to the message text.
    chat_.settings.stream |= chat_.settings.top_logprobs.has_value();
    if (auto instructions = request["instructions"].value_or<std::string>(""); !instructions.empty()) {
        add_message(Role::System, chat_.conversation).text = std::move(instructions);
    }
    for (const JsonNode& item : items_.get_items()) add_item(item);
    if (chat_.conversation.messages.empty()) throw_error("input must have at least one message");
    check_omitted_attachments(chat_.conversation);
    chat_.conversation.prefill &= items_.has_new_items();
    tools_.read_tool_choice(request["tool_choice"], chat_.output_options);
}

void ResponseRequest::add_item(const JsonNode& item) {
    Conversation& conversation = chat_.conversation;
    const auto type = item["type"].value_or<std::string>("message");
    if (type == "message") {
        add_message_item(item);
    } else if (type == "agent_message") {
        add_content(item["content"], add_message(Role::User, conversation));
    } else if (type == "reasoning") {
        if (const std::string text = read_reasoning_text(item); !text.empty())
            get_or_add_assistant_message(conversation).reasoning += text;
    } else if (type == "function_call" || type == "tool_search_call") {
        ToolCall call = make_tool_call(item["call_id"], tools_.get_flat_name(item), item["arguments"]);
        // Drops arguments that a token limit truncated, because status 400 would recur on every later turn.
        if (call.arguments.starts_with('{') && is_truncated_json(call.arguments)) call.arguments.clear();
        get_or_add_assistant_message(conversation).calls.push_back(std::move(call));
    } else if (type == "custom_tool_call") {
        const Json arguments = {{std::string(custom_argument_name), item["input"].value_or<std::string>("")}};
        std::vector<ToolCall>& calls = get_or_add_assistant_message(conversation).calls;
        calls.push_back(make_tool_call(item["call_id"], tools_.get_flat_name(item), {&arguments, item.get_name()}));
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
        Message& result = add_message(Role::Tool, conversation);
        result.call_id = read_optional_id(item["call_id"]);
        add_content(item["output"], result);
    } else if (type == "tool_search_output") {
        Message& result = add_message(Role::Tool, conversation);
        result.call_id = read_optional_id(item["call_id"]);
        tools_.load_search_output(item, result);
    } else if (type != "additional_tools") {
        reject_builtin_client_tool(item["type"]);
        item["type"].check_value(is_hosted_tool_item(type), "message, reasoning, or a call or its output");
    }
}

void ResponseRequest::add_message_item(const JsonNode& item) {
    Conversation& conversation = chat_.conversation;
    const JsonNode role = item["role"];
    if (role == "assistant") return add_content(item["content"], get_or_add_assistant_message(conversation));
    if (role == "user") return add_content(item["content"], add_message(Role::User, conversation));
    role.check_value(role == "system" || role == "developer", "system, developer, user or assistant");
    // Merges leading system messages into one, because templates put the tool definitions in the first.
    std::vector<Message>& messages = conversation.messages;
    const bool should_merge = messages.size() == 1 && messages[0].role == Role::System;
    if (should_merge) add_text("\n\n", messages[0]);
    add_content(item["content"], should_merge ? messages[0] : add_message(Role::System, conversation));
}

void ResponseRequest::add_content(const JsonNode& content, Message& message) const {
    read_content(content, message, [&](const JsonNode& part) {
        const JsonNode type = part["type"];
        if (type == "input_file" || (type == "input_image" && part["file_id"])) {
            const std::string error =
                type == "input_file"
                    ? type.get_name() + " must be input_text, output_text or input_image, not input_file"
                    : part["file_id"].get_name() + " is not supported; send image_url";
            return omit_attachment("[A file was left out: this server does not read files.]", error, message);
        }
        if (type == "input_image") {
            const JsonNode url = part["image_url"];
            ImageInput image{.url = require_nonempty_string(url),
                             .low_detail = part["detail"] == "low",
                             .field_name = url.get_name()};
            return add_image(std::move(image), service_.get_info().vision.has_value(), message);
        }
        // Codex sends an agent's message in this part, unencrypted unless the provider is OpenAI.
        if (type == "encrypted_content") return add_text(part["encrypted_content"].as<std::string>(), message);
        type.check_value(type == "input_text" || type == "output_text" || type == "text" || type == "refusal",
                         "input_text, output_text or input_image");
        add_text(part[type == "refusal" ? "refusal" : "text"].as<std::string>(), message);
    });
}

}  // namespace runnel::responses
