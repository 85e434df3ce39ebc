#include "wire/openai/response_envelope.h"

#include <ctime>
#include <ranges>

#include "wire/random_id.h"

namespace runnel::openai {
namespace {

/// `milliseconds` is the time that `timed_tokens` of the phase's `tokens` took.
void add_phase_timings(Json& timings, const std::string& phase, int tokens, int timed_tokens, double milliseconds) {
    timings[phase + "_n"] = tokens;
    timings[phase + "_ms"] = milliseconds;
    timings[phase + "_per_token_ms"] = timed_tokens > 0 ? milliseconds / timed_tokens : 0.0;
    timings[phase + "_per_second"] = compute_tokens_per_second(timed_tokens, milliseconds);
}

Json serialize_usage_and_timings(const GenerationCounts& usage) {
    return {{"usage",
             {{"prompt_tokens", usage.prompt_tokens},
              {"completion_tokens", usage.generated_tokens},
              {"total_tokens", usage.prompt_tokens + usage.generated_tokens},
              {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}}},
            {"timings", serialize_timings(usage)}};
}

}  // namespace

Json serialize_timings(const GenerationCounts& counts) {
    Json timings;
    timings["cache_n"] = counts.cached_tokens;
    const int computed_tokens = counts.prompt_tokens - counts.cached_tokens;
    add_phase_timings(timings, "prompt", computed_tokens, computed_tokens, counts.prompt_ms);
    add_phase_timings(timings, "predicted", counts.generated_tokens, counts.decode_tokens, counts.generation_ms);
    if (counts.drafted_tokens > 0) {
        timings["draft_n"] = counts.drafted_tokens;
        timings["draft_n_accepted"] = counts.accepted_tokens;
    }
    return timings;
}

Json serialize_finish_reason(std::optional<FinishReason> reason, bool has_tool_calls) {
    if (!reason) return nullptr;
    if (reason == FinishReason::Cancelled) return "cancelled";
    if (is_length_limit(reason)) return "length";
    return has_tool_calls ? "tool_calls" : "stop";
}

ResponseEnvelope::ResponseEnvelope(const Service& service, const JsonNode& request, const ResponseWriter& writer,
                                   std::string_view id_prefix, std::string_view object)
    : writer_(writer),
      stream_options_(read_stream_options(request)),
      common_fields_({{"id", make_random_id(id_prefix)},
                      {"object", object},
                      {"created", std::time(nullptr)},
                      {"model", service.get_name()},
                      {"system_fingerprint", "runnel-" RUNNEL_VERSION}}) {}

void ResponseEnvelope::send_event(const OutputEvent& event, bool has_finish_reason,
                                  const ValueWriter& write_element) const {
    const auto send_chunk = [&](int choice_count, const Json& extra_fields) {
        JsonWriter out;
        out.begin_object(common_fields_, "choices");
        out.write_array(std::views::iota(0, choice_count), [&](int /*index*/) { write_element(out); });
        out.end_object(extra_fields);
        const std::string chunk = out.take_text();
        charge_memory(3 * chunk.size());  // framing copies the chunk, which prompt logprobs can make large
        writer_.on_chunk(chunk, {});
    };
    const bool is_final = has_finish_reason && event.is_last;
    const bool has_timings = stream_options_.timings_per_token || (is_final && !stream_options_.include_usage);
    send_chunk(1, has_timings ? Json{{"timings", serialize_timings(event.usage)}} : Json());
    if (is_final && stream_options_.include_usage) send_chunk(0, serialize_usage_and_timings(event.usage));
}

void ResponseEnvelope::store_event(OutputEvent event) {
    usage_ = event.usage;
    final_events_.resize(std::max(final_events_.size(), event.choice_index + 1));
    final_events_[event.choice_index] = std::move(event);
}

std::string ResponseEnvelope::serialize_body(const EventWriter& write_element,
                                             const EventWriter& write_extra_fields) const {
    if (final_events_.empty()) return "";
    JsonWriter out(writer_.on_part);
    out.begin_object(common_fields_, "choices");
    out.write_array(final_events_, [&](const OutputEvent& event) { write_element(out, event); });
    if (write_extra_fields) write_extra_fields(out, final_events_.front());
    out.end_object(serialize_usage_and_timings(usage_));
    return out.take_text();
}

}  // namespace runnel::openai
