#pragma once

#include "chat/chat_format.h"
#include "chat/conversation.h"
#include "jinja/value.h"

namespace runnel {

struct HistoryCall {
    jinja::Text name;
    jinja::Value arguments;  ///< a mapping
    jinja::Value fields;     ///< the complete call object that the template receives
};

/// A message for the template. Its text is untrusted, except for image placeholders and the delimiters of its role.
struct HistoryMessage {
    Role role = Role::User;
    jinja::Text content;
    jinja::Text reasoning;
    std::vector<HistoryCall> calls;
    const Message* source = nullptr;  ///< null if `repair_history` created the message
    jinja::Items parts;               ///< if not empty, replaces `content`
};

/// Converts `messages`, which must outlive the result, and sorts tool results into the order of their calls.
std::vector<HistoryMessage> make_history(const std::vector<Message>& messages, const Delimiters& delimiters);

/// Returns the value of the template variable `messages`.
jinja::Value make_messages_value(const std::vector<HistoryMessage>& messages);

/// Lazy jinja::from_json: converts on first access. Errors name `field_name`. Both arguments must outlive the result.
jinja::Value make_template_value(const Json& json, std::string_view field_name);

}  // namespace runnel
