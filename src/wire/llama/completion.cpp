// Handler for /completion.
#include "base/utf8.h"
#include "wire/llama/handlers.h"
#include "wire/llama/sampling_json.h"
#include "wire/openai/logprobs_json.h"
#include "wire/openai/response_envelope.h"

namespace runnel::llama {
namespace {

std::string_view get_stop_type(FinishReason reason) {
    if (reason == FinishReason::EndOfTurn) return "eos";
    if (reason == FinishReason::Stopped) return "word";
    return reason == FinishReason::Cancelled ? "none" : "limit";
}

void add_final_fields(Json& response, const Service& service, const CompletionRequest& completion,
                      const OutputEvent& event) {
    const GenerationSettings& settings = completion.settings;
    Json params = serialize_sampling(settings.sampling);
    params["seed"] = settings.sampling.seed + event.choice_index % settings.choice_count;
    params["n_predict"] = settings.max_tokens.value_or(-1);
    params["stop"] = settings.stop_strings;
    params["ignore_eos"] = settings.ignore_eos;
    params["stream"] = settings.stream;
    params["n_probs"] = settings.top_logprobs.value_or(0);
    params["max_tokens"] = params["n_predict"];
    Json& biases = params["logit_bias"] = Json::array();
    for (const auto& [token, bias] : settings.sampling.logit_bias) biases.push_back({{"bias", bias}, {"token", token}});

    response["model"] = service.get_name();
    response["generation_settings"] = std::move(params);
    const std::vector<TokenId>& prompt = completion.prompts[event.choice_index / settings.choice_count];
    response["prompt"] = utf8::sanitize(service.get_tokenizer().decode(prompt));
    response["truncated"] = event.finish_reason == FinishReason::ContextFull;
    response["stop_type"] = get_stop_type(*event.finish_reason);
    response["stopping_word"] = event.stop_string;
    response["tokens_cached"] = event.counts.cached_tokens;
}

}  // namespace

std::string handle_completion(const Service& service, const JsonNode& request, const ResponseWriter& writer) {
    const CompletionRequest completion = openai::read_completion_request(service, request);
    const GenerationSettings& settings = completion.settings;
    const bool timings_per_token = openai::read_stream_options(request).timings_per_token;
    const bool returns_tokens = request["return_tokens"].value_or(false) || settings.stream;

    std::vector<OutputEvent> final_events(completion.prompts.size() * settings.choice_count);
    std::vector<bool> has_new_line(final_events.size());
    const auto write_event = [&](JsonWriter& out, const OutputEvent& event) {
        Json response = {{"index", event.choice_index}, {"content", event.delta.content}, {"tokens", Json::array()}};
        if (returns_tokens) {
            for (const GeneratedToken& token : event.tokens) response["tokens"].push_back(token.token);
        }
        response["id_slot"] = -1;
        response["stop"] = event.finish_reason.has_value();
        response["tokens_predicted"] = event.counts.generated_tokens;
        response["tokens_evaluated"] = event.counts.prompt_tokens;
        if (event.delta.content.contains('\n')) has_new_line[event.choice_index] = true;
        if (event.finish_reason) add_final_fields(response, service, completion, event);
        if (event.finish_reason) response["has_new_line"] = static_cast<bool>(has_new_line[event.choice_index]);
        if (event.finish_reason || timings_per_token) response["timings"] = openai::serialize_timings(event.counts);
        if (!settings.top_logprobs || event.tokens.empty()) return out.write_value(response);
        out.begin_object(response, "completion_probabilities");
        openai::write_logprobs(out, service.get_tokenizer(), event.tokens);
        out.end_object();
    };
    const auto on_event = [&](OutputEvent event) {
        if (!settings.stream) {
            final_events[event.choice_index] = std::move(event);
            return false;
        }
        JsonWriter out;
        write_event(out, event);
        writer.on_chunk(out.take_text(), {});
        return true;
    };
    service.complete(completion, writer.make_callbacks(settings.stream, on_event));
    if (settings.stream) return "";

    JsonWriter out(writer.on_part);
    if (final_events.size() == 1) {
        write_event(out, final_events[0]);
    } else {
        out.write_array(final_events, [&](const OutputEvent& event) { write_event(out, event); });
    }
    return out.take_text();
}

}  // namespace runnel::llama
