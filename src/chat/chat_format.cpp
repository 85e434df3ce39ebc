#include "chat/chat_format.h"

#include <format>

#include "chat/history.h"
#include "grammar/tags.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel {
namespace {

constexpr std::string_view tools_heading = "List of tools:";
constexpr Delimiters lfm2_delimiters{.turn_end = "<|im_end|>",
                                     .think_start = "<think>",
                                     .think_end = "</think>",
                                     .calls_start = "<|tool_call_start|>",
                                     .calls_end = "<|tool_call_end|>",
                                     .json_call_start = "<tool_call>",
                                     .json_call_end = "</tool_call>",
                                     .tools_start = "<|tool_list_start|>",
                                     .tools_end = "<|tool_list_end|>",
                                     .result_start = "<|tool_response_start|>",
                                     .result_end = "<|tool_response_end|>",
                                     .image_placeholder = "<image>",
                                     .image_token = "<image>"};
constexpr Delimiters lfm3_delimiters{.turn_end = "<|im_end|>",
                                     .think_start = "<think>",
                                     .think_end = "</think>",
                                     .calls_start = "<tool_call>",
                                     .calls_end = "</tool_call>",
                                     .tools_start = "<tools>",
                                     .tools_end = "</tools>",
                                     .result_start = "<tool_response>",
                                     .result_end = "</tool_response>",
                                     .image_placeholder = "<|vision_start|><|image|><|vision_end|>",
                                     .image_token = "<|image|>"};

jinja::Text enclose(std::string_view start, const jinja::Text& inner, std::string_view end) {
    return jinja::Text(start) + inner + jinja::Text(end);
}

jinja::Text enclose_lines(std::string_view start, const jinja::Text& inner, std::string_view end) {
    return enclose(start, enclose("\n", inner, "\n"), end);
}

/// Matches the newest published templates: Python literals for scalars, JSON for lists and objects.
jinja::Text render_python_argument(const jinja::Value& value) {
    if (value.is_sequence() || value.is_mapping()) return to_json(value);
    if (!value.is_string()) return to_text(value);
    const auto escape = [](char32_t code, std::string& out) {
        if (code != '\\' && code != '\'' && code != '\n' && code != '\r') return false;
        out = {'\\', code == '\n' ? 'n' : code == '\r' ? 'r' : static_cast<char>(code)};
        return true;
    };
    return enclose("'", transform_characters(value.get_text(), escape), "'");
}

class Lfm2Format : public ChatFormat {
public:
    std::string_view get_name() const override { return "lfm2"; }
    const Delimiters& get_delimiters() const override { return lfm2_delimiters; }

    jinja::Text render_tools(const jinja::Value& tools) const override {
        return jinja::Text(tools_heading) + " " +
               enclose(lfm2_delimiters.tools_start, to_json(tools), lfm2_delimiters.tools_end);
    }

    jinja::Text render_calls(std::span<const HistoryCall> calls) const override {
        jinja::Items rendered;
        for (const HistoryCall& call : calls) {
            jinja::Items arguments;
            for (const auto& [key, value] : call.arguments.get_entries()) {
                arguments.emplace_back(key.get_text() + "=" + render_python_argument(value));
            }
            rendered.emplace_back(call.name + enclose("(", join(arguments, ", "), ")"));
        }
        return enclose(lfm2_delimiters.calls_start, enclose("[", join(rendered, ", "), "]"), lfm2_delimiters.calls_end);
    }

    jinja::Text render_result(const jinja::Text& result) const override {
        return enclose(lfm2_delimiters.result_start, result, lfm2_delimiters.result_end);
    }

    std::vector<ImagePromptPart> render_image(const TiledImage& image) const override {
        std::vector<ImagePromptPart> parts;
        const auto add_delimiter = [&](std::string delimiter) {
            if (image.use_special_tokens) parts.push_back({std::move(delimiter), nullptr});
        };
        const int column_count = image.column_count;
        const int tile_count = column_count * image.row_count;
        add_delimiter("<|image_start|>");
        for (int i = 0; i < std::ssize(image.tiles); ++i) {
            if (i >= tile_count) {
                add_delimiter("<|img_thumbnail|>");
            } else if (tile_count > 1) {
                add_delimiter(std::format("<|img_row_{}_col_{}|>", i / column_count + 1, i % column_count + 1));
            }
            parts.push_back({{}, image.tiles[i]});
        }
        add_delimiter("<|image_end|>");
        return parts;
    }

    bool has_literal_call_delimiters() const override { return false; }
    bool can_start_undelimited_calls(char byte) const override { return byte == '['; }
    /// `[name(key=` is a call, while `[name(` or `[name()` may be the label of a link.
    bool confirms_undelimited_calls(char byte) const override { return byte == '='; }

    std::unique_ptr<ToolCallParser> make_tool_parser(std::span<const grammar::ToolSchema> tools) const override {
        return make_pythonic_tool_parser(tools);
    }

    std::unique_ptr<const grammar::ToolCallGrammar> compile_tool_grammar(
        std::span<const grammar::ToolSchema> tools, const grammar::ToolCallOptions& options) const override {
        return grammar::compile_pythonic_calls(tools, options);
    }
};

/// LFM2.5 has no delimiters around tool definitions and tool results.
class Lfm25Format final : public Lfm2Format {
public:
    std::string_view get_name() const override { return "lfm2.5"; }
    jinja::Text render_result(const jinja::Text& result) const override { return result; }
    jinja::Text render_tools(const jinja::Value& tools) const override {
        return jinja::Text(tools_heading) + " " + to_json(tools);
    }
};

/// LFM3 writes one XML tool call per block.
class Lfm3Format final : public ChatFormat {
public:
    std::string_view get_name() const override { return "lfm3"; }
    const Delimiters& get_delimiters() const override { return lfm3_delimiters; }

    jinja::Text render_tools(const jinja::Value& tools) const override {
        jinja::Items lines;
        for (const auto& tool : tools.get_items())
            lines.emplace_back(to_json(*find_entry(tool.get_entries(), "function")));
        return enclose_lines(lfm3_delimiters.tools_start, join(lines, "\n"), lfm3_delimiters.tools_end);
    }

    jinja::Text render_calls(std::span<const HistoryCall> calls) const override {
        namespace tags = grammar::tags;
        jinja::Items blocks;
        for (const HistoryCall& call : calls) {
            jinja::Text function = enclose(tags::function_start, call.name, ">\n");
            for (const auto& [key, value] : call.arguments.get_entries()) {
                function.append(enclose(tags::parameter_start, key.get_text(), ">"));
                const jinja::Text text = value.is_string() ? value.get_text() : to_json(value);
                function.append(enclose_lines("", text, tags::parameter_end) + "\n");
            }
            function.write(tags::function_end);
            blocks.emplace_back(enclose_lines(lfm3_delimiters.calls_start, function, lfm3_delimiters.calls_end));
        }
        return join(blocks, "\n\n");
    }

    jinja::Text render_result(const jinja::Text& result) const override {
        return enclose_lines(lfm3_delimiters.result_start, result, lfm3_delimiters.result_end);
    }

    std::vector<ImagePromptPart> render_image(const TiledImage& image) const override {
        std::vector<ImagePromptPart> parts = {{"<|vision_start|>", nullptr}};
        for (const auto& tile : image.tiles) parts.push_back({{}, tile});
        parts.push_back({"<|vision_end|>", nullptr});
        return parts;
    }

    bool has_literal_call_delimiters() const override { return true; }
    bool can_start_undelimited_calls(char byte) const override { return byte == '<'; }
    bool confirms_undelimited_calls(char /*byte*/) const override { return false; }

    std::unique_ptr<ToolCallParser> make_tool_parser(std::span<const grammar::ToolSchema> tools) const override {
        return make_xml_tool_parser(tools);
    }

    std::unique_ptr<const grammar::ToolCallGrammar> compile_tool_grammar(
        std::span<const grammar::ToolSchema> tools, const grammar::ToolCallOptions& options) const override {
        return grammar::compile_xml_calls(tools, options);
    }
};

}  // namespace

const ChatFormat& detect_chat_format(std::string_view source) {
    static const Lfm2Format lfm2;
    static const Lfm25Format lfm25;
    static const Lfm3Format lfm3;
    if (source.contains(grammar::tags::function_start)) return lfm3;
    const bool is_lfm25 = source.contains(tools_heading) && !source.contains(lfm2_delimiters.tools_start);
    return is_lfm25 ? lfm25 : lfm2;
}

/// Uses LFM2's turn delimiters and the `lfm2.5` tool list, which needs no special token. `repair_history` adds earlier
/// tool calls, as for any template that drops them.
std::string_view get_builtin_template() {
    return R"({{- bos_token -}}
{%- set listed = "List of tools: " ~ tools | tojson if tools else "" -%}
{%- if listed and messages[0].role != "system" -%}
    {{- "<|im_start|>system\n" ~ listed ~ "<|im_end|>\n" -}}
{%- endif -%}
{%- for message in messages -%}
    {%- set extra = listed if loop.first and message.role == "system" else "" -%}
    {{- "<|im_start|>" ~ message.role ~ "\n" ~ [message.content, extra] | select | join("\n") ~ "<|im_end|>\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- "<|im_start|>assistant\n" -}}
{%- endif -%}
)";
}

}  // namespace runnel
