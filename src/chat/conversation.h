#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "image/image.h"

// A protocol-independent chat. `field_name` identifies a value in error messages. The Json pointers refer to request
// data that is only passed to the template, and that must outlive these structs.
namespace runnel {

enum class Role { System, User, Assistant, Tool };

struct ImageInput {
    size_t offset = 0;  ///< byte offset in Message::text
    std::string url;
    std::shared_ptr<const Image> decoded;  ///< if set, used instead of `url`
    bool low_detail = false;
    std::string field_name;
};

/// A tool call in an earlier assistant message.
struct ToolCall {
    std::optional<std::string> id;
    std::string name;
    std::string arguments;  ///< a JSON object; blank or null means no arguments
    std::string arguments_field;
    const Json* raw_json = nullptr;  ///< if set, the original object; the template also sees its other members
};

/// One part of a tool result, for templates that render the parts separately.
struct ToolResultPart {
    enum class Kind { Text, Image, ToolReference };
    Kind kind = Kind::Text;
    size_t text_bytes = 0;  ///< its length in Message::text
    std::string tool_name;  ///< ToolReference: the deferred tool whose definition is printed here
};

struct Message {
    Role role = Role::User;
    std::string text;
    std::vector<ImageInput> images;
    std::string reasoning;
    std::vector<ToolCall> calls;
    std::optional<std::string> call_id;  ///< the tool call that this result belongs to
    const Json* raw_json = nullptr;      ///< see ToolCall::raw_json
    std::vector<ToolResultPart> parts;   ///< if not empty, covers all of `text` and `images`
    std::string attachment_error;        ///< why `text` has a note instead of an attachment, if it has one
};

struct Conversation {
    std::vector<Message> messages;
    std::vector<const Json*> tools;                              ///< in the format that templates expect
    std::vector<std::pair<std::string, const Json*>> variables;  ///< template variables; the last duplicate wins
    bool add_generation_prompt = true;                           ///< has no effect on a prefill
    bool prefill = true;              ///< continue a final assistant message, unless it has tool calls
    bool preserve_reasoning = false;  ///< keep the reasoning of earlier turns
    bool enable_reasoning = true;     ///< false sets `enable_thinking` to false and hides any reasoning
    std::optional<std::time_t> now;   ///< for `strftime_now`; defaults to the system clock
};

}  // namespace runnel
