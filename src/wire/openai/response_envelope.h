#pragma once

#include <nlohmann/json.hpp>

#include "wire/openai/requests.h"

namespace runnel::openai {

/// Returns llama-server's `timings` object.
Json serialize_timings(const GenerationCounts& counts);

/// Returns null for an unfinished choice. "cancelled" is an extension to OpenAI's values.
Json serialize_finish_reason(std::optional<FinishReason> reason, bool has_tool_calls);

/// Wraps the choices of a chat or text completion with the id, usage and timings fields.
class ResponseEnvelope {
public:
    ResponseEnvelope(const Service& service, const JsonNode& request, const ResponseWriter& writer,
                     std::string_view id_prefix, std::string_view object);

    /// Sends a chunk whose single element of `choices` is written by write_element.
    void send_event(const OutputEvent& event, bool has_finish_reason, const ValueWriter& write_element) const;

    /// Stores a choice's only event for the non-streaming response.
    void store_event(OutputEvent event);
    using EventWriter = std::function<void(JsonWriter&, const OutputEvent&)>;
    /// Returns the body with one choice per stored event, or "" if streaming. write_extra_fields gets the first event.
    std::string serialize_body(const EventWriter& write_element, const EventWriter& write_extra_fields = {}) const;

private:
    const ResponseWriter& writer_;
    StreamOptions stream_options_;
    Json common_fields_;
    std::vector<OutputEvent> final_events_;
    GenerationCounts usage_;
};

}  // namespace runnel::openai
