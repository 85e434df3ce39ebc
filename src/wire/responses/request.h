#pragma once

#include "wire/responses/stored_items.h"
#include "wire/responses/tools.h"

namespace runnel::responses {

/// Converts a Responses request to a ChatRequest. The request's JSON must outlive this object.
class ResponseRequest {
public:
    ResponseRequest(const Service& service, const JsonNode& request, const ResponseWriter& writer);

    const ChatRequest& get_chat() const { return chat_; }
    const ToolRegistry& get_tools() const { return tools_; }
    bool is_streaming() const { return is_streaming_; }
    bool is_stored() const { return is_stored_; }
    const StoredItems& get_stored_items() const { return items_; }

private:
    void add_item(const JsonNode& item);
    void add_message_item(const JsonNode& item);
    void add_content(const JsonNode& content, Message& message) const;

    const Service& service_;
    ChatRequest chat_;
    StoredItems items_;
    ToolRegistry tools_;
    bool is_streaming_;
    bool is_stored_;
};

}  // namespace runnel::responses
