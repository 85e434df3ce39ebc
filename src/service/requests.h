#pragma once

#include <format>
#include <functional>
#include <stop_token>
#include <variant>

#include "base/error.h"
#include "chat/constraint_compiler.h"
#include "chat/conversation.h"
#include "engine/generation.h"
#include "service/prompt_scores.h"

// The request and event types that all front ends exchange with Service.
namespace runnel {

/// The limit on generations per request: the number of prompts times choice_count.
constexpr int max_choices = 128;

/// The longest prompt that Service::count_tokens accepts by default, unless the context length is larger.
constexpr int max_counted_tokens = 1 << 20;

struct GenerationSettings {
    SamplingOptions sampling;  ///< choice i of a prompt uses seed + i
    std::optional<int> max_tokens;
    int choice_count = 1;  ///< per prompt
    std::vector<std::string> stop_strings;
    bool include_stop_string = false;                ///< the output ends with the stop string that matched
    bool skip_special_tokens = true;                 ///< false keeps every control token in the output
    std::vector<std::string> preserved_tokens = {};  ///< control tokens that are never skipped
    bool ignore_eos = false;
    bool cache_prompt = true;
    bool stream = false;                     ///< one event per token instead of one per choice
    std::optional<int> top_logprobs;         ///< if set, returns logprobs with this many alternatives per token
    std::optional<int> prompt_logprobs;      ///< the same as top_logprobs, for prompt tokens
    std::vector<float> adapter_scales = {};  ///< see GenerationRequest::adapter_scales
};

struct ChatRequest {
    Conversation conversation;
    StructuredOutputOptions output_options;  ///< Service::chat fills in the fields that depend on the prompt
    ReasoningFormat reasoning_format = ReasoningFormat::Deepseek;
    bool include_reasoning = true;  ///< false omits the reasoning from the output, without changing the prompt
    GenerationSettings settings;
};

/// Text, in which special tokens are parsed, or one token ID.
using PromptPart = std::variant<std::string_view, TokenId>;

/// Choice i continues prompt i / settings.choice_count.
struct CompletionRequest {
    std::vector<std::vector<TokenId>> prompts;
    std::optional<ResponseFormat> response_format;
    bool echo = false;  ///< each choice's text starts with its prompt
    GenerationSettings settings;
};

/// The output of one choice since its previous event.
struct OutputEvent {
    size_t choice_index = 0;
    OutputDelta delta;  ///< can lag behind `tokens`: a possible prefix of a delimiter or stop string is buffered
    std::vector<GeneratedToken> tokens;
    GenerationCounts counts;                            ///< running totals for this choice
    GenerationCounts usage;                             ///< running totals for the request
    int reasoning_token_count = 0;                      ///< number of leading `tokens` that are reasoning
    std::shared_ptr<const PromptScores> prompt_scores;  ///< in a choice's first event, with settings.prompt_logprobs

    std::optional<FinishReason> finish_reason;  ///< never Failed, which is thrown instead
    std::string stop_string;                    ///< set for FinishReason::Stopped
    bool is_last = false;                       ///< last event of the request
};

/// The front end's callbacks for a generation request. They run on the calling thread; if one throws, generation is
/// cancelled and the exception propagates to the caller.
struct StreamCallbacks {
    /// Returns whether anything was sent to the client.
    std::function<bool(OutputEvent)> on_event;
    /// Optional. Called when a stream has sent nothing for 5 seconds. usage.prompt_tokens is set even before prefill.
    std::function<void(const GenerationCounts& usage)> send_keep_alive;
    /// A stop request from any thread ends generation within one step. The call then returns normally, with the partial
    /// output and FinishReason::Cancelled.
    std::stop_token stop;
    /// Optional. Called before the first event with the comma-separated schema keywords that are not enforced.
    std::function<void(const std::string&)> on_ignored_keywords;
    Sha256 cache_scope{};  ///< see GenerationRequest::cache_scope
};

inline std::string format_no_vision_error(std::string_view field) {
    return std::format("{} is an image, but the model has no vision tower loaded (--mmproj)", field);
}

inline bool is_length_limit(std::optional<FinishReason> finish_reason) {
    return finish_reason == FinishReason::Length || finish_reason == FinishReason::ContextFull;
}

inline double compute_tokens_per_second(double token_count, double milliseconds) {
    return milliseconds > 0 ? 1000 * token_count / milliseconds : 0;
}

}  // namespace runnel
