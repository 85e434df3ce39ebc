#pragma once

#include "base/log.h"
#include "chat/reasoning_tracker.h"
#include "service/prompt.h"
#include "service/requests.h"

namespace runnel {

/// The generations of one request. Choice i continues prompt i / settings.choice_count.
struct GenerationGroup {
    std::string_view log_label;
    const GenerationSettings& settings;
    std::vector<TokenPrompt> prompts;
    std::vector<std::unique_ptr<TokenConstraint>> constraints;  ///< one per choice
    std::vector<std::string_view> preserved_tokens;             ///< control tokens that appear in the output
    ReasoningTracker reasoning;                                 ///< stop strings are ignored inside reasoning
    /// Parses a choice's next output bytes, which precede any stop string and can end inside a UTF-8 character.
    std::function<OutputDelta(size_t choice_index, std::string_view output, std::optional<FinishReason>)> parse_output;

    size_t size() const { return prompts.size() * settings.choice_count; }
};

/// Generates all choices concurrently. On return or exception, the engine holds nothing of `group`. Writes the engine's
/// queued messages to `log`, and one summary line per choice if should_log_choices is set.
void run_generation_group(Engine& engine, GenerationGroup group, const StreamCallbacks& callbacks, const LogSink& log,
                          bool should_log_choices);

}  // namespace runnel
