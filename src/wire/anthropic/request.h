#pragma once

#include "wire/declared_tools.h"

namespace runnel::anthropic {

/// Converts a Messages request to a ChatRequest. The request's JSON must outlive this object.
class MessagesRequest {
public:
    MessagesRequest(const Service& service, const JsonNode& request);

    const ChatRequest& get_chat() const { return chat_; }

private:
    void add_tools(const JsonNode& list);
    void read_tool_choice(const JsonNode& choice);

    void add_system_prompt(const JsonNode& content);
    void add_user_message(const JsonNode& content);
    void add_assistant_message(const JsonNode& content);
    void add_content(const JsonNode& content, Message& message);
    void add_block(const JsonNode& block, Message& message);
    void add_document(const JsonNode& block, Message& message);
    void add_search_result(const JsonNode& block, Message& message);

    bool supports_images_;
    ChatRequest chat_;
    DeclaredTools tools_;
};

}  // namespace runnel::anthropic
