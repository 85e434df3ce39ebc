#include "wire/anthropic/request.h"

#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "wire/anthropic/typed_tools.h"

namespace runnel::anthropic {
namespace {

ChatRequest read_generation_fields(const Service& service, const JsonNode& request) {
    reject_chat_completion_fields(request);
    ChatRequest chat = read_single_choice_chat(service, request);
    chat.output_options.streams_calls = true;

    const JsonNode thinking = request["thinking"];
    if (thinking["type"] == "enabled" || thinking["type"] == "disabled") {
        chat.conversation.enable_reasoning = thinking["type"] == "enabled";
    }
    if (const JsonNode budget = thinking["budget_tokens"]) chat.output_options.reasoning_budget = budget.get_count(0);

    chat.output_options.response_format = read_output_format(request);
    return chat;
}

ImageInput read_image(const JsonNode& source) {
    source["type"].check_value(source["type"] == "base64" || source["type"] == "url", "base64 or url");
    std::string url = require_nonempty_string(source[source["type"] == "url" ? "url" : "data"]);
    if (source["type"] == "base64") url.insert(0, "data:;base64,");
    return {.url = std::move(url), .field_name = source.get_name()};
}

/// Adds a line "NAME: VALUE" for each of `names` that is a member of `block`.
void add_header_lines(const JsonNode& block, std::initializer_list<std::string_view> names, Message& message) {
    for (const std::string_view name : names) {
        if (!block[name]) continue;
        const std::string_view separator = message.text.empty() || message.text.ends_with('\n') ? "" : "\n";
        add_text(std::format("{}{}: {}\n", separator, name, block[name].as<std::string>()), message);
    }
}

/// Matches encrypted reasoning and the blocks of another provider's server-side tools.
bool is_ignored_block(std::string_view type) {
    return type == "redacted_thinking" || type.ends_with("_tool_use") || type.ends_with("_tool_result");
}

}  // namespace

MessagesRequest::MessagesRequest(const Service& service, const JsonNode& request)
    : supports_images_(service.get_info().vision.has_value()),
      chat_(read_generation_fields(service, request)),
      tools_(service, chat_) {
    add_tools(request["tools"]);
    add_system_prompt(request["system"]);
    for (const JsonNode& message : read_object_array(require_field(request["messages"]))) {
        const JsonNode role = message["role"];
        if (role == "user") {
            add_user_message(message["content"]);
        } else if (role == "assistant") {
            add_assistant_message(message["content"]);
        } else {
            role.check_value(role == "system", "user, assistant or system");
            add_content(message["content"], add_message(Role::System, chat_.conversation));
        }
    }
    check_omitted_attachments(chat_.conversation);
    read_tool_choice(request["tool_choice"]);
}

void MessagesRequest::add_tools(const JsonNode& list) {
    const std::vector<JsonNode> tools = read_object_array(list);
    check_tool_count(tools.size());
    // Server-side tool search is not run, so a request that declares it has no deferred tools.
    const bool has_server_search = std::ranges::any_of(tools, [](const JsonNode& tool) {
        return is_server_tool(tool) && tool["type"].as<std::string>().starts_with("tool_search_tool");
    });
    for (const JsonNode& tool : tools) {
        if (is_server_tool(tool)) continue;
        tools_.add_tool(tool, describe_client_tool(tool), tool["defer_loading"].value_or(false) && !has_server_search);
    }
}

void MessagesRequest::read_tool_choice(const JsonNode& choice) {
    StructuredOutputOptions& options = chat_.output_options;
    options.single_call = choice["disable_parallel_tool_use"].value_or(false);
    const JsonNode type = choice["type"];
    if (type == "tool") {
        const std::string name = require_nonempty_string(choice["name"]);
        tools_.require_tool(name);
        return force_tool_call(name, options);
    }
    type.check_value(!choice || type == "auto" || type == "any" || type == "none", "auto, any, none or tool");
    if (type == "none") options.tools.clear();
    options.call_required = type == "any";
    if (options.call_required && options.tools.empty()) throw_error(R"(tool_choice is "any", but there are no tools)");
}

void MessagesRequest::add_system_prompt(const JsonNode& content) {
    Message system{Role::System};
    // Claude Code's first line differs between conversations, which would defeat the prefix cache.
    const auto strip_billing_header = [&text = system.text, &system] {
        if (!text.starts_with("x-anthropic-billing-header:") || !system.images.empty()) return;
        const size_t end = text.find('\n');
        text.erase(0, end == std::string::npos ? end : end + 1);
    };
    read_content(content, system, [&](const JsonNode& block) {
        add_block(block, system);
        strip_billing_header();
    });
    strip_billing_header();
    if (!system.text.empty() || !system.images.empty())
        add_message(Role::System, chat_.conversation) = std::move(system);
}

/// Adds each tool_result block as a separate tool message, before the user message.
void MessagesRequest::add_user_message(const JsonNode& content) {
    Message user_message{Role::User};
    bool has_results = false;
    read_content(content, user_message, [&](const JsonNode& block) {
        if (block["type"] != "tool_result") return add_block(block, user_message);
        has_results = true;
        Message& result = add_message(Role::Tool, chat_.conversation);
        result.call_id = read_optional_id(block["tool_use_id"]);
        add_content(block["content"], result);
        if (block["is_error"].value_or(false)) prepend_text("Error: ", result);
    });
    if (!has_results || !user_message.text.empty() || !user_message.images.empty())
        add_message(Role::User, chat_.conversation) = std::move(user_message);
}

void MessagesRequest::add_assistant_message(const JsonNode& content) {
    Message& message = get_or_add_assistant_message(chat_.conversation);
    read_content(content, message, [&](const JsonNode& block) {
        if (block["type"] == "thinking") {
            message.reasoning += block["thinking"].value_or<std::string>("");
            return;
        }
        if (block["type"] != "tool_use") return add_block(block, message);
        message.calls.push_back(make_tool_call(block["id"], require_nonempty_string(block["name"]), block["input"]));
    });
}

void MessagesRequest::add_content(const JsonNode& content, Message& message) {
    read_content(content, message, [&](const JsonNode& block) { add_block(block, message); });
}

void MessagesRequest::add_block(const JsonNode& block, Message& message) {
    const std::string type = require_nonempty_string(block["type"]);
    if (type == "text") return add_text(block["text"].as<std::string>(), message);
    if (type == "image") return add_image(read_image(block["source"]), supports_images_, message);
    if (type == "document") return add_document(block, message);
    if (type == "search_result") return add_search_result(block, message);
    if (type == "tool_reference" && message.role == Role::Tool)
        return tools_.load_tool(require_nonempty_string(block["tool_name"]), message);
    block["type"].check_value(is_ignored_block(type), "text, image, document or search_result here");
}

void MessagesRequest::add_document(const JsonNode& block, Message& message) {
    add_header_lines(block, {"title", "context"}, message);
    const JsonNode source = block["source"];
    if (source["type"] == "text") return add_text(source["data"].as<std::string>(), message);
    if (const JsonNode content = source["content"]; source["type"] == "content") {
        return content.is_string() ? add_text(content.as<std::string>(), message) : add_content(content, message);
    }
    omit_attachment("[A document was left out: this model reads only plain text.]",
                    source.get_name() + " is not supported: a document must be plain text", message);
}

void MessagesRequest::add_search_result(const JsonNode& block, Message& message) {
    add_header_lines(block, {"source", "title"}, message);
    for (const JsonNode& part : read_object_array(block["content"])) {
        add_block(part, message);
        add_text("\n", message);
    }
}

}  // namespace runnel::anthropic
