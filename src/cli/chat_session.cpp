#include "cli/chat_session.h"

#include <algorithm>
#include <cstdio>
#include <format>

#include "base/os/os.h"
#include "base/os/streams.h"
#include "frontend/console.h"
#include "service/truncate_history.h"

namespace runnel {
namespace {

void write_dimmed_stderr(std::string_view text) {
    if (text.empty()) return;
    const bool is_dimmed = os::is_terminal(stderr) && !os::get_env("NO_COLOR");
    os::write_text(stderr, std::format("{}{}{}", is_dimmed ? "\x1b[2m" : "", escape_control_chars(text),
                                       is_dimmed ? "\x1b[0m" : ""));
}

std::string format_timings(const OutputEvent& last_event) {
    const GenerationCounts& counts = last_event.usage;
    const int computed_count = counts.prompt_tokens - counts.cached_tokens;
    std::string line = std::format("prompt: {} tokens, {:.1f}/s", computed_count,
                                   compute_tokens_per_second(computed_count, counts.prompt_ms));
    if (counts.cached_tokens > 0) line += std::format(", {} more cached", counts.cached_tokens);
    line += std::format(" | output: {} tokens, {:.1f}/s", counts.generated_tokens,
                        compute_tokens_per_second(counts.decode_tokens, counts.generation_ms));
    if (counts.drafted_tokens > 0) {
        line += std::format(", {} of {} draft tokens accepted", counts.accepted_tokens, counts.drafted_tokens);
    }
    if (is_length_limit(last_event.finish_reason)) line += " | truncated by -n or -c";
    if (last_event.finish_reason == FinishReason::Cancelled) line += " | stopped";
    return line + "\n";
}

/// Drops the oldest turns and logs a note if the context cannot hold a response of typical length.
void fit_history_to_context(const Service& service, ChatRequest& request, const std::stop_token& stop) {
    constexpr int typical_output_tokens = 1024;
    const int context_length = service.get_info().context_length;
    const int reserved_tokens =
        std::min({typical_output_tokens, context_length / 4, request.settings.max_tokens.value_or(context_length)});
    const int prompt_tokens = service.count_tokens(request, {.stop = stop});
    if (prompt_tokens < context_length - reserved_tokens) return;
    const size_t dropped_count = truncate_history(service, prompt_tokens, reserved_tokens, request, {.stop = stop});
    // If the new message alone exceeds the context, the request is rejected and the history is unchanged.
    if (dropped_count > 0 && service.count_tokens(request, {.stop = stop}) < context_length)
        log_line(std::format("note: the context of {} tokens is full, so the {} oldest messages are dropped",
                             context_length, dropped_count));
}

}  // namespace

ChatSession::ChatSession(const Service& service, const std::string& system_prompt) : service_(service) {
    if (!system_prompt.empty()) messages_.push_back({.role = Role::System, .text = system_prompt});
}

void ChatSession::clear_history() {
    std::erase_if(messages_, [](const Message& entry) { return entry.role != Role::System; });
}

bool ChatSession::send_message(Message message, std::stop_token stop) {
    ChatRequest request = service_.make_default_chat();
    std::vector<Message>& messages = request.conversation.messages = messages_;
    messages.push_back(std::move(message));
    request.settings.stream = true;
    if (!messages_.empty() && messages_.back().role == Role::Assistant) fit_history_to_context(service_, request, stop);

    Message output{.role = Role::Assistant};
    OutputEvent last_event;
    const auto end_reasoning = [&output] {
        if (output.text.empty() && !output.reasoning.empty())
            write_dimmed_stderr(output.reasoning.ends_with('\n') ? "\n" : "\n\n");
    };
    const auto print_event = [&, is_terminal = os::is_terminal(stdout)](OutputEvent event) {
        write_dimmed_stderr(event.delta.reasoning);
        output.reasoning += event.delta.reasoning;
        if (const std::string& text = event.delta.content; !text.empty()) {
            end_reasoning();
            write_output(is_terminal ? escape_control_chars(text) : text);
            output.text += text;
        }
        last_event = std::move(event);
        return true;
    };
    service_.chat(request, {.on_event = print_event, .stop = std::move(stop)});

    end_reasoning();
    if (!output.text.ends_with('\n')) write_output("\n");
    write_dimmed_stderr(format_timings(last_event));
    if (!output.text.empty()) {
        messages.push_back(std::move(output));
        messages_ = std::move(messages);
    }
    return is_length_limit(last_event.finish_reason);
}

}  // namespace runnel
