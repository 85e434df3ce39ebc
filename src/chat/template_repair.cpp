#include "chat/template_repair.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/strings.h"

namespace runnel {
namespace {

/// Replaces </think> inside a tool call during rendering; the template would otherwise treat it as the end of earlier
/// reasoning and truncate the call. A request cannot forge the sentinel, because only trusted text matches.
constexpr const char* think_end_sentinel = "RUNNEL_QUOTED_THINK_END";

bool would_lose_calls(const HistoryMessage& message, const TemplateTraits& traits) {
    if (!traits.capabilities.prints_tool_calls) return true;
    if (!traits.prints_calls_with_text && !message.content.empty()) return true;
    if (!traits.prints_several_calls && message.calls.size() > 1) return true;
    for (const HistoryCall& call : message.calls) {
        for (const auto& [key, value] : call.arguments.get_entries()) {
            const std::string_view text = value.is_string() ? value.get_text().view() : "";
            if (text.find_first_of(traits.unescaped_characters) != std::string_view::npos) return true;
        }
    }
    return false;
}

void inline_calls(HistoryMessage& message, const TemplateTraits& traits, const ChatFormat& format) {
    const std::string_view think_end = format.get_delimiters().think_end;
    const jinja::Text block = replace(format.render_calls(message.calls), jinja::Text(think_end), think_end_sentinel);
    size_t offset = message.content.size();
    if (traits.puts_calls_first) {
        const size_t found = jinja::find_last(message.content.view(), think_end);
        offset = found == jinja::Text::npos ? 0 : found + think_end.size();
    }
    message.content = message.content.substr(0, offset) + block + message.content.substr(offset);
    message.calls.clear();
}

void inline_reasoning(HistoryMessage& message, const Delimiters& delimiters) {
    const jinja::Text reasoning = std::exchange(message.reasoning, {});
    if (strip(message.content).view().starts_with(delimiters.think_start)) return;
    message.content =
        jinja::Text(delimiters.think_start) + reasoning + jinja::Text(delimiters.think_end) + message.content;
}

void add_system_text(std::vector<HistoryMessage>& messages, const jinja::Text& text, const TemplateTraits& traits) {
    if (!traits.capabilities.prints_system_role) {
        const auto user = std::ranges::find(messages, Role::User, &HistoryMessage::role);
        if (user != messages.end()) {
            user->content = text + "\n" + user->content;
            return;
        }
    }
    if (messages[0].role != Role::System) messages.insert(messages.begin(), {.role = Role::System});
    jinja::Text& content = messages[0].content;
    content = content.empty() ? text : content + "\n" + text;
}

void flatten_parts(HistoryMessage& message) {
    if (message.parts.empty()) return;
    for (const ToolResultPart& part : message.source->parts) {
        if (part.kind != ToolResultPart::Kind::ToolReference) continue;
        throw_error(
            R"(a part's type must be text or image_url: the chat template has no deferred tools, so it cannot show )"
            R"(the tool_reference to "{}")",
            utf8::truncate(part.tool_name, 200));
    }
    message.parts.clear();
}

bool needs_think_block(const TemplateTraits& traits) {
    return !traits.capabilities.prints_reasoning && traits.capabilities.parses_think_block;
}

}  // namespace

void repair_history(std::vector<HistoryMessage>& messages, const jinja::Value& tools, const TemplateTraits& traits,
                    const ChatFormat& format) {
    const TemplateCapabilities& capabilities = traits.capabilities;
    if (tools.is_truthy() && !capabilities.lists_tools) add_system_text(messages, format.render_tools(tools), traits);
    for (HistoryMessage& message : messages) {
        if (!message.reasoning.empty() && needs_think_block(traits)) inline_reasoning(message, format.get_delimiters());
        if (!message.calls.empty() && would_lose_calls(message, traits)) inline_calls(message, traits, format);
        if (message.role != Role::Tool) continue;
        if (!capabilities.defers_tools) flatten_parts(message);
        if (!capabilities.prints_tool_results || (!capabilities.lists_tools && !traits.delimits_results)) {
            message.content = format.render_result(message.content);
        }
        if (!capabilities.prints_tool_results) message.role = Role::User;
    }
}

jinja::Text restore_sentinels(const jinja::Text& prompt, const Delimiters& delimiters) {
    const std::string_view sentinel = think_end_sentinel;
    jinja::Text out;
    size_t copied_bytes = 0;
    for (size_t offset = prompt.find_trusted(sentinel); offset != jinja::Text::npos;
         offset = prompt.find_trusted(sentinel, copied_bytes)) {
        out.append(prompt.substr(copied_bytes, offset - copied_bytes));
        out.write(delimiters.think_end, jinja::Trust::untrusted);
        copied_bytes = offset + sentinel.size();
    }
    return out + prompt.substr(copied_bytes);
}

std::vector<std::string> describe_defects(const TemplateTraits& traits) {
    const TemplateCapabilities& capabilities = traits.capabilities;
    std::vector<std::string> defects;
    const auto add_if = [&defects](bool has_defect, const char* phrase) {
        if (has_defect) defects.emplace_back(phrase);
    };
    const bool prints_all_parts = traits.prints_calls_with_text && traits.prints_several_calls;
    add_if(!capabilities.lists_tools, "ignores the list of tools");
    add_if(!capabilities.prints_tool_calls, "drops earlier tool calls");
    add_if(capabilities.prints_tool_calls && !prints_all_parts, "drops part of some messages with tool calls");
    add_if(!traits.unescaped_characters.empty(), "does not escape the arguments of earlier tool calls");
    add_if(!capabilities.prints_tool_results, "drops tool results");
    add_if(needs_think_block(traits), "ignores reasoning_content");
    return defects;
}

}  // namespace runnel
