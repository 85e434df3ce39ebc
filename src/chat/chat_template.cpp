#include "chat/chat_template.h"

#include <algorithm>

#include "base/error.h"
#include "base/request_memory.h"
#include "base/text.h"
#include "chat/history.h"
#include "chat/template_probe.h"
#include "chat/template_repair.h"
#include "jinja/strings.h"
#include "jinja/template.h"

namespace runnel {
namespace {

/// Appended to a prefill before rendering, to locate and remove whatever the template prints after the prefill.
constexpr const char* prefill_sentinel = "RUNNEL_PREFILL_END";

/// Probe conversations are tiny, so a low step limit quickly detects a template that does not terminate.
constexpr jinja::Limits probe_limits{.max_steps = 1'000'000};

constexpr int64_t max_request_bytes = int64_t{448} << 20;
constexpr int64_t min_rendering_bytes = int64_t{64} << 20;

/// Returns the request's template variables. Older templates use `keep_past_thinking` for `preserve_thinking`.
jinja::Entries make_request_variables(const Conversation& conversation) {
    jinja::Entries variables;
    for (const auto& [name, value] : conversation.variables) {
        set_entry(variables, jinja::Text(name), make_template_value(*value, "chat_template_kwargs"));
    }
    if (!conversation.enable_reasoning) set_entry(variables, "enable_thinking", false);
    for (const char* name : {"preserve_thinking", "keep_past_thinking"}) {
        if (conversation.preserve_reasoning && !find_entry(variables, name)) variables.emplace_back(name, true);
    }
    return variables;
}

/// Returns Jinja's `none` if the conversation has no tools.
jinja::Value make_tools_value(const Conversation& conversation) {
    jinja::Items tools;
    for (const Json* tool : conversation.tools) tools.push_back(make_template_value(*tool, "tools"));
    return tools.empty() ? nullptr : jinja::Value::make_sequence(std::move(tools));
}

/// If `history` ends with an assistant prefill, appends the sentinel and returns the content to continue. An empty
/// prefill only requests a new turn and is dropped. A prefill with only reasoning continues the reasoning.
std::optional<jinja::Text> extract_prefill(std::vector<HistoryMessage>& history, bool& add_generation_prompt,
                                           const Delimiters& delimiters) {
    HistoryMessage& last = history.back();
    if (last.role != Role::Assistant || !last.calls.empty()) return std::nullopt;
    add_generation_prompt = last.content.empty() && last.reasoning.empty() && history.size() > 1;
    if (add_generation_prompt) {
        history.pop_back();
        return std::nullopt;
    }
    if (last.content.empty() && !last.reasoning.empty()) {
        last.content = jinja::Text(delimiters.think_start) + std::exchange(last.reasoning, {});
    }
    return std::exchange(last.content, last.content + prefill_sentinel);
}

/// Returns whether `prompt`, ignoring trailing whitespace, ends with a trusted `delimiter` (not user text).
bool ends_with_delimiter(const jinja::Text& prompt, std::string_view delimiter) {
    const jinja::Text trimmed = strip(prompt, jinja::Side::right);
    return trimmed.size() >= delimiter.size() &&
           trimmed.find_trusted(delimiter, trimmed.size() - delimiter.size()) != jinja::Text::npos;
}

/// If `prefill` opens a reasoning block, also removes an empty block that the template printed before it.
jinja::Text truncate_at_sentinel(const jinja::Text& prompt, const jinja::Text& prefill, const Delimiters& delimiters) {
    const size_t end = prompt.find_trusted(prefill_sentinel);
    if (end == jinja::Text::npos)
        throw_error("the chat template does not print the final assistant message to continue");
    const std::string empty_block = std::string(delimiters.think_start).append(delimiters.think_end);
    const bool opens_twice = prefill.view().starts_with(delimiters.think_start) &&
                             prompt.view().substr(0, end).ends_with(empty_block + std::string(prefill.view()));
    return opens_twice ? prompt.substr(0, end - prefill.size() - empty_block.size()) + prefill : prompt.substr(0, end);
}

bool is_reasoning_prefill(const jinja::Text& prompt, const jinja::Text& prefill, const Delimiters& delimiters) {
    if (prefill.find(delimiters.think_end) != jinja::Text::npos) return false;
    if (strip(prefill).view().starts_with(delimiters.think_start)) return true;
    const size_t prefill_start = prompt.size() - std::min(prefill.size(), prompt.size());
    return ends_with_delimiter(prompt.substr(0, prefill_start), delimiters.think_start);
}

std::string_view strip_reasoning(std::string_view prefill, const Delimiters& delimiters) {
    const size_t end = prefill.find(delimiters.think_end);
    if (end == std::string_view::npos || !trim(prefill).starts_with(delimiters.think_start)) return prefill;
    prefill.remove_prefix(end + delimiters.think_end.size());
    return prefill.substr(std::min(prefill.find_first_not_of('\n'), prefill.size()));
}

std::vector<ImagePlaceholder> find_image_placeholders(const jinja::Text& prompt,
                                                      const std::vector<HistoryMessage>& history,
                                                      std::string_view placeholder) {
    std::vector<ImagePlaceholder> placeholders;
    size_t search_start = 0;
    for (const HistoryMessage& message : history) {
        if (message.source == nullptr) continue;
        for (const ImageInput& image : message.source->images) {
            const size_t offset = prompt.find_trusted(placeholder, search_start);
            if (offset == jinja::Text::npos)
                throw_error("the chat template omits an image, such as {}", image.field_name);
            search_start = offset + placeholder.size();
            placeholders.push_back({{offset, search_start}, &image});
        }
    }
    if (!placeholders.empty() && prompt.find_trusted(placeholder, search_start) != jinja::Text::npos) {
        throw_error("the chat template writes more {} placeholders than there are images", placeholder);
    }
    return placeholders;
}

jinja::Template parse_chat_template(std::string_view source) try {
    return jinja::Template(source);
} catch (const Error& error) {
    throw_error("the chat template is not valid: {}", error.what());
}

}  // namespace

struct ChatTemplate::State {
    State(std::string_view raw_source, std::string_view bos, std::string_view eos)
        : source(raw_source.empty() ? get_builtin_template() : raw_source),
          program(parse_chat_template(source)),
          bos_token(bos),
          eos_token(eos),
          format(detect_chat_format(source)) {
        const auto render_probe = [this](const jinja::Value& messages, const jinja::Value& tools) {
            const jinja::Entries variables = make_request_variables({.preserve_reasoning = true});
            return program.render(add_standard_variables(variables, messages, tools, true), 0, probe_limits);
        };
        traits = probe_template(source, format.get_delimiters(), render_probe);
        if (raw_source.empty()) {
            defects = {"is missing, so a built-in one is used"};
        } else if (traits.render_error.empty()) {
            defects = describe_defects(traits);
        } else {
            defects = {"fails on a minimal conversation (" + traits.render_error + ")"};
        }
    }

    /// Returns `entries` plus the variables that transformers sets, which a request cannot override.
    jinja::Entries add_standard_variables(jinja::Entries entries, const jinja::Value& messages,
                                          const jinja::Value& tools, bool add_generation_prompt) const {
        set_entry(entries, "messages", messages);
        set_entry(entries, "tools", tools);
        set_entry(entries, "add_generation_prompt", add_generation_prompt);
        set_entry(entries, "bos_token", jinja::Text(bos_token));
        set_entry(entries, "eos_token", jinja::Text(eos_token));
        if (!find_entry(entries, "documents")) entries.emplace_back("documents", nullptr);
        return entries;
    }

    std::string source;
    jinja::Template program;
    std::string bos_token;
    std::string eos_token;
    const ChatFormat& format;
    TemplateTraits traits;
    std::vector<std::string> defects;
};

ChatTemplate::ChatTemplate(std::string_view source, std::string_view bos_token, std::string_view eos_token)
    : state_(std::make_shared<const State>(source, bos_token, eos_token)) {}

const std::string& ChatTemplate::get_source() const {
    return state_->source;
}

const TemplateCapabilities& ChatTemplate::get_capabilities() const {
    return state_->traits.capabilities;
}

const ChatFormat& ChatTemplate::get_format() const {
    return state_->format;
}

const std::vector<std::string>& ChatTemplate::get_defects() const {
    return state_->defects;
}

ChatPrompt ChatTemplate::render(const Conversation& conversation) const {
    // Small JSON values are much larger as Jinja values, so the parsed request and the rendering share one limit.
    const MemoryScope memory_scope;
    const int64_t max_bytes = std::max(max_request_bytes - RequestMemory::commit_charges(), min_rendering_bytes);
    const jinja::Budget request_budget({.max_bytes = static_cast<size_t>(max_bytes)});
    const Delimiters& delimiters = get_format().get_delimiters();
    std::vector<HistoryMessage> history = make_history(conversation.messages, delimiters);
    const jinja::Value tools = make_tools_value(conversation);

    bool add_generation_prompt = conversation.add_generation_prompt;
    const std::optional<jinja::Text> prefill =
        conversation.prefill ? extract_prefill(history, add_generation_prompt, delimiters) : std::nullopt;
    repair_history(history, tools, state_->traits, get_format());
    jinja::Entries variables = state_->add_standard_variables(
        make_request_variables(conversation), make_messages_value(history), tools, add_generation_prompt);
    set_entry(variables, "continue_final_message", prefill.has_value());

    const std::time_t now = conversation.now.value_or(std::time(nullptr));
    jinja::Text text;
    try {
        text = restore_sentinels(state_->program.render(variables, now), delimiters);
    } catch (const Error& error) {
        throw_error("the chat template failed: {}", error.what());
    }
    if (prefill) text = truncate_at_sentinel(text, *prefill, delimiters);
    const bool in_reasoning =
        prefill ? is_reasoning_prefill(text, *prefill, delimiters) : ends_with_delimiter(text, delimiters.think_start);
    return {.text = std::string(text.view()),
            .literal_ranges = text.get_untrusted_ranges(),
            .images = find_image_placeholders(text, history, delimiters.image_placeholder),
            .in_reasoning = in_reasoning,
            .after_reasoning = ends_with_delimiter(text, delimiters.think_end),
            .continues_content = prefill && !in_reasoning,
            .prefill = std::string(prefill && !in_reasoning ? strip_reasoning(prefill->view(), delimiters) : "")};
}

}  // namespace runnel
