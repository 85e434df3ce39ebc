#pragma once

#include "wire/content_blocks.h"
#include "wire/json_writer.h"
#include "wire/responses/tools.h"

namespace runnel::responses {

/// Presents a ContentBlock as an output item of a response.
class OutputItem {
public:
    /// `block` must be empty and must outlive this object.
    OutputItem(const ContentBlock& block, const ToolRegistry& tools, const Tokenizer& tokenizer);

    /// Returns the part of get_text() that was added since the previous call.
    std::string_view take_new_text();
    /// Parses a custom tool's complete input. Called when the block has ended.
    void finalize();
    void add_tokens(std::span<const GeneratedToken> tokens) { tokens_.append_range(tokens); }

    const std::string& get_id() const { return id_; }
    const std::string& get_tool_name() const { return tool_.client_name.name; }
    /// Returns the reasoning, the message text, a function's arguments or a custom tool's input.
    const std::string& get_text() const { return tool_.is_custom ? custom_input_ : block_.text; }
    std::span<const GeneratedToken> get_tokens() const { return tokens_; }

    /// The strings that the Responses API uses for one item type.
    struct ProtocolNames {
        const char* type;
        const char* id_prefix;
        const char* text_key;
        const char* text_event;  ///< null if the item has no such events
    };
    const ProtocolNames& get_names() const;

    void write_item(JsonWriter& out, std::string_view status) const;
    /// Writes the single content part of a reasoning or message item.
    void write_content_part(JsonWriter& out) const;

private:
    void decode_partial_input();

    const ContentBlock& block_;
    const Tokenizer& tokenizer_;
    ToolRegistry::Tool tool_;
    std::string id_;
    std::string call_id_;
    std::vector<GeneratedToken> tokens_;  ///< a message's tokens, if logprobs are requested
    size_t taken_bytes_ = 0;
    std::string custom_input_;
    size_t decoded_json_bytes_ = 0;
};

}  // namespace runnel::responses
