#include <algorithm>

#include <nlohmann/json.hpp>

#include "wire/openai/requests.h"

namespace runnel::openai {
namespace {

std::vector<TokenId> read_prompt(const Service& service, const Json& prompt, bool adds_bos) {
    JsonNode(&prompt, "prompt").check_value(prompt.is_string() || prompt.is_array(), "a string or an array");
    std::vector<PromptPart> parts;
    for (const Json& part : prompt) {  // iterating a JSON string yields the string itself
        parts.push_back(part.is_string() ? PromptPart(part.get_ref<const std::string&>())
                                         : read_token(service, part, "a token in prompt"));
    }
    return service.encode_prompt(parts, adds_bos);
}

}  // namespace

CompletionRequest read_completion_request(const Service& service, const JsonNode& request) {
    CompletionRequest completion{.settings = service.make_default_settings()};
    read_settings(service, request, completion.settings);
    std::optional<int>& top_logprobs = completion.settings.top_logprobs;
    const int n_probs = request["n_probs"].get_integer_or(0, 0, max_text_top_logprobs);
    if (n_probs > 0) top_logprobs = n_probs;
    if (const JsonNode logprobs = request["logprobs"]; logprobs && *logprobs.get_json() != false) {
        top_logprobs = *logprobs.get_json() == true ? 0 : logprobs.get_integer(0, max_text_top_logprobs);
    }

    const bool adds_bos = request["add_special_tokens"].value_or(true);
    // `prompt` is a string, an array of strings and token IDs, or an array of such prompts.
    const Json& prompt = *require_field(request["prompt"]).get_json();
    const auto is_id = [](const Json& part) { return part.is_number(); };
    if (!prompt.is_array() || prompt.empty() || std::any_of(prompt.begin(), prompt.end(), is_id)) {
        completion.prompts.push_back(read_prompt(service, prompt, adds_bos));
    } else {
        if (prompt.size() > max_choices)
            throw_error("prompt may have at most {} prompts, not {}", max_choices, prompt.size());
        for (const Json& item : prompt) completion.prompts.push_back(read_prompt(service, item, adds_bos));
    }
    completion.response_format = read_output_format(request);
    return completion;
}

}  // namespace runnel::openai
