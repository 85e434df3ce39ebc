#include "chat/template_probe.h"

#include <expected>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/history.h"
#include "jinja/from_json.h"

namespace runnel {
namespace {

// Each part of a probe conversation contains a unique word, which is searched for in the rendered prompt.
constexpr const char* probe_tools =
    R"([{"type": "function", "function": {"name": "probe_tool", "description": "A probe.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}},
                   "required": ["key"]}}}])";

constexpr const char* deferred_probe_tools =
    R"([{"type": "function", "defer_loading": true, "function": {"name": "probe_tool", "description": "probe_purpose"}}])";

/// Returns an assistant message with one tool call for each of `values`, followed by the tool results.
std::vector<Message> make_probe_exchange(const char* text, std::initializer_list<std::string_view> values) {
    static const Json tool_fields = {{"name", "probe_call"}};
    std::vector<Message> messages{{Role::Assistant, text}};
    for (const std::string_view value : values) {
        const std::string id = std::to_string(100'000'000 + messages.size());
        messages[0].calls.push_back({id, "probe_call", dump_json({{"key", value}})});
        messages.push_back({.role = Role::Tool, .text = "probe_result", .call_id = id, .raw_json = &tool_fields});
    }
    return messages;
}

bool contains(const jinja::Text& prompt, std::string_view word) {
    return prompt.find(word) != jinja::Text::npos;
}

class TemplateProber {
public:
    TemplateProber(const Delimiters& delimiters, const ProbeRenderer& render)
        : delimiters_(delimiters), render_(render) {}

    TemplateTraits run() {
        TemplateTraits traits;
        TemplateCapabilities& capabilities = traits.capabilities;
        capabilities.prints_system_role = contains(render_or_empty(), "probe_system");
        if (!capabilities.prints_system_role) initial_messages_.erase(initial_messages_.begin());

        traits.render_error = try_render().error_or("");
        const Message reasoning_message{.role = Role::Assistant, .text = "probe_text", .reasoning = "probe_thought"};
        capabilities.prints_reasoning = contains(render_or_empty({reasoning_message}), "probe_thought");
        capabilities.lists_tools = contains(render_or_empty({}, probe_tools), "probe_tool");
        probe_calls(traits);

        // Omit the call if the template does not print calls, since the call may be what makes it fail.
        const std::vector<Message> without_call{{Role::Assistant, "probe_text"}, {Role::Tool, "probe_result"}};
        const jinja::Text with_result =
            render_or_empty(capabilities.prints_tool_calls ? make_probe_exchange("", {"probe_value"}) : without_call);
        capabilities.prints_tool_results = contains(with_result, "probe_result");
        traits.delimits_results = contains(with_result, delimiters_.result_start);
        capabilities.defers_tools = capabilities.prints_tool_results && probe_deferred_tools();
        return traits;
    }

private:
    /// Renders the initial messages followed by `messages`, or returns the template's error message.
    std::expected<jinja::Text, std::string> try_render(std::vector<Message> messages = {}, const char* tools = "null") {
        messages.insert_range(messages.begin(), initial_messages_);
        try {
            return render_(make_messages_value(make_history(messages, delimiters_)),
                           jinja::from_json_text(tools, "probe"));
        } catch (const Error& error) {
            return std::unexpected(error.what());
        }
    }

    /// Returns the result of try_render, or an empty text if the template fails.
    jinja::Text render_or_empty(std::vector<Message> messages = {}, const char* tools = "null") {
        return try_render(std::move(messages), tools).value_or(jinja::Text());
    }

    bool probe_deferred_tools() {
        std::vector<Message> exchange = make_probe_exchange("", {"probe_value"});
        if (contains(render_or_empty(exchange, deferred_probe_tools), "probe_purpose")) return false;
        exchange.back().parts = {{.kind = ToolResultPart::Kind::ToolReference, .tool_name = "probe_tool"}};
        return contains(render_or_empty(exchange, deferred_probe_tools), "probe_purpose");
    }

    void probe_calls(TemplateTraits& traits) {
        const auto render_exchange = [this](const char* text, std::initializer_list<std::string_view> values) {
            return render_or_empty(make_probe_exchange(text, values), probe_tools);
        };
        const jinja::Text call_only = render_exchange("", {"probe_value"});
        traits.capabilities.prints_tool_calls = contains(call_only, "probe_call") && contains(call_only, "probe_value");
        if (!traits.capabilities.prints_tool_calls) return;

        const jinja::Text mixed = render_exchange("probe_text", {"probe_value"});
        traits.prints_calls_with_text = contains(mixed, "probe_text") && contains(mixed, "probe_value");
        traits.puts_calls_first = traits.prints_calls_with_text && mixed.find("probe_value") < mixed.find("probe_text");
        const jinja::Text several = render_exchange("", {"probe_first", "probe_second"});
        traits.prints_several_calls = contains(several, "probe_first") && contains(several, "probe_second");

        // Escaping is probed only for Pythonic calls; other syntaxes have different rules.
        if (!contains(call_only, "probe_call(key=")) return;
        for (const char special : std::string_view("'\"\\\n\r")) {
            const std::string value = {'x', special, 'y'};
            const jinja::Text printed = render_exchange("", {value});
            const bool other_quote = (special == '\'' && contains(printed, "=\"" + value + '"')) ||
                                     (special == '"' && contains(printed, "='" + value + '\''));
            const std::string escaped = {'x', '\\', special == '\n' ? 'n' : special == '\r' ? 'r' : special, 'y'};
            if (!other_quote && !contains(printed, escaped)) traits.unescaped_characters += special;
        }
    }

    const Delimiters& delimiters_;
    const ProbeRenderer& render_;
    std::vector<Message> initial_messages_{{Role::System, "probe_system"}, {Role::User, "probe_user"}};
};

}  // namespace

TemplateTraits probe_template(std::string_view source, const Delimiters& delimiters, const ProbeRenderer& render) {
    TemplateTraits traits = TemplateProber(delimiters, render).run();
    traits.capabilities.parses_think_block = source.contains(delimiters.think_end);
    return traits;
}

}  // namespace runnel
