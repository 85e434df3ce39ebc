#pragma once

#include <string_view>

#include "chat/tool_call_parser.h"
#include "grammar/grammar.h"
#include "image/tiling.h"
#include "jinja/value.h"

namespace runnel {

struct HistoryCall;

/// The strings that structure a conversation. Each may be one token or several. All except `image_placeholder` start
/// with their only '<' and end with '>'.
struct Delimiters {
    std::string_view turn_end;
    std::string_view think_start;
    std::string_view think_end;
    std::string_view calls_start;
    std::string_view calls_end;
    std::string_view json_call_start;  ///< other model families' tags around one JSON call; may be empty
    std::string_view json_call_end;
    std::string_view tools_start;
    std::string_view tools_end;
    std::string_view result_start;
    std::string_view result_end;
    std::string_view image_placeholder;  ///< what a template prints for an image
    std::string_view image_token;        ///< the token at each position that receives an image embedding
};

/// Either a delimiter, or an image tile that occupies one Delimiters::image_token position per embedding.
struct ImagePromptPart {
    std::string delimiter;
    std::shared_ptr<const ImageTile> tile;
};

/// The conversation and tool call syntax of one model family. No other class contains family-specific syntax.
class ChatFormat {
public:
    virtual ~ChatFormat() = default;

    virtual std::string_view get_name() const = 0;
    virtual const Delimiters& get_delimiters() const = 0;

    // Fallbacks for templates that do not print tools, calls or results.
    virtual jinja::Text render_tools(const jinja::Value& tools) const = 0;
    virtual jinja::Text render_calls(std::span<const HistoryCall> calls) const = 0;
    virtual jinja::Text render_result(const jinja::Text& result) const = 0;

    /// Returns the parts that replace an image placeholder in the prompt.
    virtual std::vector<ImagePromptPart> render_image(const TiledImage& image) const = 0;

    /// Returns whether call delimiters are ordinary text in reasoning, inside a value, or when unpaired.
    virtual bool has_literal_call_delimiters() const = 0;
    virtual bool can_start_undelimited_calls(char byte) const = 0;
    /// Returns whether `byte` proves that a prefix of undelimited calls is not ordinary text.
    virtual bool confirms_undelimited_calls(char byte) const = 0;
    /// `tools` must outlive the parser.
    virtual std::unique_ptr<ToolCallParser> make_tool_parser(std::span<const grammar::ToolSchema> tools) const = 0;
    /// Returns a grammar for text that the tool parser reads as valid calls of `tools`.
    virtual std::unique_ptr<const grammar::ToolCallGrammar> compile_tool_grammar(
        std::span<const grammar::ToolSchema> tools, const grammar::ToolCallOptions& options) const = 0;
};

/// Detects the format from the template's `source`, never from the model's name. Defaults to `lfm2`.
const ChatFormat& detect_chat_format(std::string_view source = {});

/// Returns the template for model files that have none.
std::string_view get_builtin_template();

}  // namespace runnel
