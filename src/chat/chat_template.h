#pragma once

#include <memory>
#include <string_view>

#include "base/token.h"
#include "chat/conversation.h"

namespace runnel {

class ChatFormat;

struct ImagePlaceholder {
    ByteRange range;          ///< in ChatPrompt::text
    const ImageInput* image;  ///< owned by the Conversation
};

struct ChatPrompt {
    std::string text;                       ///< starts with BOS only if the template writes it
    std::vector<ByteRange> literal_ranges;  ///< request text, which must yield no control token; sorted, disjoint
    std::vector<ImagePlaceholder> images;   ///< in prompt order
    bool in_reasoning = false;              ///< the text ends inside an open reasoning block
    bool after_reasoning = false;           ///< the text ends with the end-of-reasoning delimiter
    bool continues_content = false;         ///< the text ends inside prefilled assistant content
    std::string prefill;                    ///< that content, without any preceding reasoning
};

/// What a template supports without repairs, detected by rendering small probe conversations.
struct TemplateCapabilities {
    bool lists_tools = false;
    bool prints_tool_calls = false;
    bool prints_tool_results = false;
    bool prints_system_role = false;
    bool prints_reasoning = false;    ///< from a message field, not only from `content`
    bool parses_think_block = false;  ///< looks for a reasoning block in a message's content
    bool defers_tools = false;        ///< prints a deferred tool only where a tool result references it
};

/// Renders conversations with a model's Jinja template, rewriting messages that the template would drop or corrupt.
/// Immutable, cheap to copy and thread-safe.
class ChatTemplate {
public:
    /// An empty `source` selects the built-in template. Throws Error, with the line number, on a syntax error.
    ChatTemplate(std::string_view source, std::string_view bos_token, std::string_view eos_token);

    const std::string& get_source() const;
    const TemplateCapabilities& get_capabilities() const;
    const ChatFormat& get_format() const;

    /// Returns the template's defects as phrases that follow "the chat template", such as "drops earlier tool calls".
    const std::vector<std::string>& get_defects() const;

    /// Throws Error if a tool call has invalid arguments, or if the template raises an error or exceeds its limits.
    ChatPrompt render(const Conversation& conversation) const;

private:
    struct State;
    std::shared_ptr<const State> state_;
};

}  // namespace runnel
