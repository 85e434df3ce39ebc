#include "chat/history.h"

#include <map>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/utf8.h"
#include "jinja/budget.h"
#include "jinja/from_json.h"
#include "jinja/printing.h"
#include "jinja/strings.h"

namespace runnel {
namespace {

jinja::Text make_untrusted(std::string_view text) {
    return jinja::Text(text, jinja::Trust::untrusted);
}

/// Returns the members of `raw_json` in order, with `overrides` applied. An undefined value removes its key.
jinja::Value merge_fields(const Json* raw_json, const jinja::Entries& overrides) {
    jinja::Entries entries;
    if (raw_json != nullptr) {
        jinja::check_item_count(raw_json->size());
        const jinja::Reservation reservation(raw_json->size() * sizeof(jinja::Entries::value_type));
        entries.reserve(raw_json->size() + overrides.size());
        for (const auto& [name, value] : raw_json->get_ref<const Json::object_t&>()) {
            const jinja::Value key = make_untrusted(name);
            const bool is_overridden = find_entry(overrides, key) != nullptr;
            entries.emplace_back(key, is_overridden ? jinja::Value() : make_template_value(value, "messages"));
        }
    }
    for (const auto& [key, value] : overrides) set_entry(entries, key, value);
    std::erase_if(entries, [](const auto& entry) { return entry.second.is_undefined(); });
    return jinja::Value::make_mapping(std::move(entries));
}

jinja::Value parse_arguments(const ToolCall& call) {
    const jinja::Text text = strip(make_untrusted(call.arguments));
    jinja::Value value = text.empty() ? nullptr : jinja::from_json_text(text.view(), call.arguments_field);
    if (value.is_none()) return jinja::Value::make_mapping({});
    if (value.is_mapping()) return value;
    throw_error("{} must be a JSON object, got {}", call.arguments_field, utf8::truncate(to_json(value).view(), 60));
}

HistoryCall make_history_call(const ToolCall& call) {
    HistoryCall result{make_untrusted(call.name), parse_arguments(call)};
    jinja::Entries overrides;
    if (call.id) overrides.emplace_back("id", make_untrusted(*call.id));
    if (call.raw_json == nullptr) overrides.emplace_back("type", "function");
    const Json* raw = call.raw_json != nullptr ? &call.raw_json->at("function") : nullptr;
    overrides.emplace_back("function", merge_fields(raw, {{"name", result.name}, {"arguments", result.arguments}}));
    result.fields = merge_fields(call.raw_json, overrides);
    return result;
}

jinja::Items make_result_parts(const Message& message, const Delimiters& delimiters) {
    jinja::Items parts;
    if (message.parts.size() == 1 && message.parts[0].kind == ToolResultPart::Kind::Text) return parts;  // as a string
    const auto add_part = [&parts](const char* type, const char* key, const jinja::Text& text) {
        parts.push_back(jinja::Value::make_mapping({{"type", type}, {key, text}}));
    };
    size_t offset = 0;
    for (const auto& [kind, text_bytes, tool_name] : message.parts) {
        if (kind == ToolResultPart::Kind::ToolReference) {
            add_part("tool_reference", "name", make_untrusted(tool_name));
            continue;
        }
        const bool is_text = kind == ToolResultPart::Kind::Text;
        const std::string_view text = std::string_view(message.text).substr(offset, text_bytes);
        add_part("text", "text", is_text ? make_untrusted(text) : jinja::Text(delimiters.image_placeholder));
        offset += text_bytes;
    }
    return parts;
}

HistoryMessage make_history_message(const Message& message, const Delimiters& delimiters) {
    HistoryMessage result{.role = message.role, .reasoning = make_untrusted(message.reasoning), .source = &message};
    const std::string_view text = message.text;
    size_t copied_bytes = 0;
    for (const ImageInput& image : message.images) {
        result.content.append(make_untrusted(text.substr(copied_bytes, image.offset - copied_bytes)));
        result.content.write(delimiters.image_placeholder);
        copied_bytes = image.offset;
    }
    result.content.append(make_untrusted(text.substr(copied_bytes)));

    const auto mark_trusted = [&result](std::initializer_list<std::string_view> allowed) {
        for (const std::string_view delimiter : allowed) {
            result.content = replace(result.content, jinja::Text(delimiter), jinja::Text(delimiter));
        }
    };
    if (message.role == Role::System) mark_trusted({delimiters.tools_start, delimiters.tools_end});
    if (message.role == Role::Assistant) {
        mark_trusted({delimiters.calls_start, delimiters.calls_end, delimiters.think_start, delimiters.think_end});
    }
    for (const ToolCall& call : message.calls) result.calls.push_back(make_history_call(call));
    result.parts = make_result_parts(message, delimiters);
    return result;
}

/// In a prompt, only order links a tool result to its call. Results whose id matches no call keep their position.
void sort_tool_results(std::vector<HistoryMessage>& messages, size_t assistant_index) {
    std::multimap<std::string_view, size_t> pending_calls;
    for (size_t i = 0; const ToolCall& call : messages[assistant_index].source->calls) {
        if (call.id) pending_calls.emplace(*call.id, i++);
    }
    std::vector<size_t> indices;
    std::map<size_t, HistoryMessage> by_call;
    for (size_t i = assistant_index + 1; i < messages.size() && messages[i].role == Role::Tool; ++i) {
        const std::optional<std::string>& id = messages[i].source->call_id;
        if (!id || !pending_calls.contains(*id)) continue;
        by_call.emplace(pending_calls.extract(pending_calls.lower_bound(*id)).mapped(), std::move(messages[i]));
        indices.push_back(i);
    }
    for (size_t i = 0; auto& [call, result] : by_call) messages[indices[i++]] = std::move(result);
}

jinja::Value make_message_value(const HistoryMessage& message) {
    constexpr const char* role_names[] = {"system", "user", "assistant", "tool"};
    const auto omit_if_empty = [](const jinja::Value& value) { return value.is_truthy() ? value : jinja::Value(); };
    const jinja::Value content = message.parts.empty() ? message.content : jinja::Value::make_sequence(message.parts);
    jinja::Entries overrides{{"role", role_names[static_cast<int>(message.role)]}, {"content", content}};
    const jinja::Value reasoning = omit_if_empty(message.reasoning);
    for (const char* key : {"reasoning_content", "reasoning", "thinking"}) overrides.emplace_back(key, reasoning);
    jinja::Items calls;
    for (const HistoryCall& call : message.calls) calls.push_back(call.fields);
    overrides.emplace_back("tool_calls", omit_if_empty(jinja::Value::make_sequence(std::move(calls))));
    const Message* source = message.source;
    if (source != nullptr && source->call_id) overrides.emplace_back("tool_call_id", make_untrusted(*source->call_id));
    return merge_fields(source != nullptr ? source->raw_json : nullptr, overrides);
}

}  // namespace

std::vector<HistoryMessage> make_history(const std::vector<Message>& messages, const Delimiters& delimiters) {
    if (messages.empty()) throw_error("messages must have at least one message");
    std::vector<HistoryMessage> history;
    history.reserve(messages.size());
    for (const Message& message : messages) history.push_back(make_history_message(message, delimiters));
    for (size_t i = 0; i < history.size(); ++i) {
        if (history[i].calls.size() > 1) sort_tool_results(history, i);
    }
    return history;
}

jinja::Value make_messages_value(const std::vector<HistoryMessage>& messages) {
    jinja::Items items;
    for (const HistoryMessage& message : messages) items.push_back(make_message_value(message));
    return jinja::Value::make_sequence(std::move(items));
}

jinja::Value make_template_value(const Json& json, std::string_view field_name) {
    const auto convert = [&json, field_name] {
        try {
            return jinja::from_json(json);
        } catch (const Error& error) {
            throw_error("{} is too large: {}", field_name, error.what());
        }
    };
    if (!json.is_structured()) return convert();
    return jinja::Value::make_deferred(json.is_array() ? jinja::Value::Kind::sequence : jinja::Value::Kind::mapping,
                                       max_json_depth, convert);
}

}  // namespace runnel
