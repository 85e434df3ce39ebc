#pragma once

#include <deque>

#include "wire/fields.h"

// Helpers that build a Conversation from a wire format's messages and tools, charging the request for the memory.
namespace runnel {

Message& add_message(Role role, Conversation& conversation);
/// Reuses the last message if its role is assistant, because some formats split one turn into several items.
Message& get_or_add_assistant_message(Conversation& conversation);

void add_text(std::string_view text, Message& message);
void prepend_text(std::string_view text, Message& message);
/// Calls omit_image instead if supports_images is false.
void add_image(ImageInput image, bool supports_images, Message& message);
void add_tool_reference(std::string tool_name, Message& message);

/// Adds `note` instead of an attachment that the model cannot read. check_omitted_attachments may throw `error`.
void omit_attachment(std::string_view note, const std::string& error, Message& message);
void omit_image(std::string_view field, Message& message);
/// Throws Error for an omitted attachment in a system message, or in the last user message unless a tool result follows
/// it. Other messages keep the note, because the client resends the attachment with every later turn.
void check_omitted_attachments(const Conversation& conversation);

/// Throws Error for a field that affects the prompt or reasoning and that only /v1/chat/completions supports.
void reject_chat_completion_fields(const JsonNode& request);

/// Reads `content`: a string, null, or an array of parts, each of which read_part adds to `message`.
void read_content(const JsonNode& content, Message& message, const std::function<void(const JsonNode&)>& read_part);

/// `arguments` is a JSON object, its serialized text, or absent.
ToolCall make_tool_call(const JsonNode& id, std::string name, const JsonNode& arguments);

/// Limits the number of tools, for formats that rewrite each tool before the prompt length is known.
void check_tool_count(size_t count);

/// Owns JSON values that a request points to but that are not part of the request body.
class JsonStorage {
public:
    JsonStorage();
    ~JsonStorage();

    const Json& parse(std::string_view text);

    /// Converts `tool`, whose schema is under schema_key, to the definition that chat templates expect. Members keep
    /// their order; each member of `overrides` replaces the member with its key or is appended.
    const Json& define_tool(const JsonNode& tool, std::string_view schema_key, const Json& overrides,
                            bool is_deferred = false);

private:
    std::unique_ptr<std::deque<Json>> values_;
};

}  // namespace runnel
