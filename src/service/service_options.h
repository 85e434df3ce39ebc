#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "chat/output_parser.h"
#include "engine/engine_options.h"
#include "ops/sampling/sampling_options.h"
#include "service/text_store.h"

namespace runnel {

/// Overrides the model's default sampling options. A request's fields override the result.
struct SamplingOverrides {
    std::optional<float> temperature;
    std::optional<int> top_k;
    std::optional<float> top_p;
    std::optional<float> min_p;
    std::optional<float> repeat_penalty;
    std::optional<float> frequency_penalty;
    std::optional<float> presence_penalty;
    std::optional<int> repeat_last_n;
    std::optional<float> typical_p;
    std::optional<float> top_n_sigma;
    std::optional<SamplerOrder> order;
    // Models have no defaults for DRY and XTC.
    DryOptions dry;
    XtcOptions xtc;
};

/// Looks up a format by its name in llama-server.
inline std::optional<ReasoningFormat> find_reasoning_format(std::string_view name) {
    if (name == "auto" || name == "deepseek") return ReasoningFormat::Deepseek;
    if (name == "deepseek-legacy") return ReasoningFormat::DeepseekLegacy;
    if (name == "none") return ReasoningFormat::None;
    return std::nullopt;
}

struct ReasoningOptions {
    ReasoningFormat format = ReasoningFormat::Deepseek;
    bool is_enabled = true;            ///< false hides the reasoning, and skips it if the chat template supports that
    std::optional<int> budget_tokens;  ///< the reasoning block is closed after this many tokens
    std::optional<bool> preserve;      ///< keeps earlier turns' reasoning in prompts; unset follows the template
};

struct ImageOptions {
    // These override the model's own tiling settings.
    std::optional<int> max_tiles;  ///< 1 disables tiling
    std::optional<int> min_tiles;
    std::optional<int> min_tokens;  ///< per untiled image or thumbnail
    std::optional<int> max_tokens;
    std::optional<bool> thumbnail;
    std::optional<bool> bicubic;  ///< false selects bilinear

    bool allow_remote_urls = false;         ///< fetch http:// and https:// URLs
    std::filesystem::path media_directory;  ///< root for file:// URLs; empty rejects them
};

/// Embedding normalization modes, numbered as llama-server's embd_normalize. Any other value p selects the p-norm.
constexpr int no_norm = -1;
constexpr int int16_norm = 0;  ///< scales the maximum absolute value to 32760
constexpr int euclidean_norm = 2;

/// Defaults for requests that omit these fields.
struct RetrievalOptions {
    int norm = euclidean_norm;
    bool truncate = false;
};

struct ServiceOptions {
    ModelFiles files;
    EngineOptions engine;
    /// Responses name the model by the alphabetically first alias, as llama-server does, or else by its file name.
    std::set<std::string> aliases;

    SamplingOverrides sampling;
    std::optional<int> max_tokens;  ///< request default
    std::optional<uint64_t> seed;   ///< request default; if unset, each request gets a random seed
    bool ignore_eos = false;        ///< request default
    bool cache_prompt = true;       ///< request default

    // The default constraint for requests without tools or a response format. At most one of the two is set.
    std::shared_ptr<const Json> schema;  ///< enforced strictly
    std::string grammar;                 ///< GBNF

    std::string chat_template;         ///< Jinja source that replaces the model's template
    std::string chat_template_kwargs;  ///< a JSON object; a request's chat_template_kwargs override its keys
    ReasoningOptions reasoning;
    bool prefill_assistant = true;  ///< continues a final assistant message instead of starting a new turn
    bool tool_grammar = true;       ///< false leaves tool calls unconstrained under tool_choice "auto"
    bool tool_stream = false;       ///< default for tool_stream, which streams tool call arguments incrementally

    ImageOptions images;
    RetrievalOptions retrieval;
    std::shared_ptr<TextStore> store;  ///< stored responses; if null, the service creates its own
    /// Whether engine.log also gets a line for each generation and each chat template workaround.
    bool log_activity = true;
};

}  // namespace runnel
