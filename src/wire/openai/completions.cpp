// Handler for /v1/completions.
#include <algorithm>
#include <utility>

#include "wire/openai/handlers.h"
#include "wire/openai/logprobs_json.h"
#include "wire/openai/response_envelope.h"

namespace runnel::openai {

std::string handle_completion(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    CompletionRequest completion = read_completion_request(service, request);
    const GenerationSettings& settings = completion.settings;
    completion.echo = request["echo"].value_or(false);
    const std::optional<int> prompt_logprobs = read_prompt_logprobs(request, settings.stream, max_text_top_logprobs);
    const std::optional<int> echoed_logprobs = completion.echo ? settings.top_logprobs : std::nullopt;
    completion.settings.prompt_logprobs = std::max(prompt_logprobs, echoed_logprobs);  // nullopt is less than any value

    struct ChoiceState {
        std::vector<GeneratedToken> pending_tokens;  ///< tokens whose text is still buffered
        std::shared_ptr<const PromptScores> pending_scores;
        size_t text_offset = 0;
    };
    std::vector<ChoiceState> choices(completion.prompts.size() * settings.choice_count);
    const auto write_element = [&](JsonWriter& out, const OutputEvent& event) {
        out.begin_object({{"index", event.choice_index},
                          {"text", event.delta.content},
                          {"finish_reason", serialize_finish_reason(event.finish_reason, false)}},
                         "logprobs");
        if (settings.top_logprobs) {
            const CompletionTokens tokens{completion.echo ? event.prompt_scores.get() : nullptr, *settings.top_logprobs,
                                          event.tokens};
            write_completion_logprobs(out, service.get_tokenizer(), tokens, choices[event.choice_index].text_offset);
        } else {
            out.write_value(nullptr);
        }
        if (prompt_logprobs) {
            out.write_key("prompt_logprobs");
            write_prompt_logprobs(out, service.get_tokenizer(), *event.prompt_scores, *prompt_logprobs);
        }
        out.end_object();
    };
    ResponseEnvelope envelope(service, request, writer, "cmpl-", "text_completion");
    const auto on_event = [&](OutputEvent event) {
        if (!settings.stream) {
            envelope.store_event(std::move(event));
            return false;
        }
        ChoiceState& choice = choices[event.choice_index];
        choice.pending_tokens.append_range(event.tokens);
        if (event.prompt_scores) choice.pending_scores = event.prompt_scores;
        if (!event.finish_reason && event.delta.content.empty()) return false;
        event.tokens = std::exchange(choice.pending_tokens, {});
        event.prompt_scores = std::exchange(choice.pending_scores, {});
        envelope.send_event(event, event.finish_reason.has_value(), [&](auto& out) { write_element(out, event); });
        return true;
    };
    service.complete(completion, writer.make_callbacks(settings.stream, on_event));
    return envelope.serialize_body(write_element);
}

}  // namespace runnel::openai
