// Reads a JSON request from standard input, and prints the tokens sampled from its row of logits as a JSON array.

#include <iostream>

#include <nlohmann/json.hpp>

#include "ops/sampling/sampler.h"
#include "sampling/parity_constraint.h"

namespace runnel {
namespace {

SamplingOptions parse_options(const nlohmann::json& fields) {
    SamplingOptions options;
    const auto read_field = [&](const char* name, auto& value) { value = fields.value(name, value); };
    read_field("temperature", options.temperature);
    read_field("top_k", options.top_k);
    read_field("top_p", options.top_p);
    read_field("min_p", options.min_p);
    read_field("typical_p", options.typical_p);
    read_field("top_n_sigma", options.top_n_sigma);
    read_field("repeat_penalty", options.repeat_penalty);
    read_field("frequency_penalty", options.frequency_penalty);
    read_field("presence_penalty", options.presence_penalty);
    read_field("dry_multiplier", options.dry.multiplier);
    read_field("xtc_probability", options.xtc.probability);
    read_field("xtc_threshold", options.xtc.threshold);
    read_field("logit_bias", options.logit_bias);
    read_field("order", options.order);
    return options;
}

/// Each draw is a seed and a position. The context is "recent_tokens", after enough other tokens to reach the position.
std::vector<TokenId> sample_tokens(const nlohmann::json& input) {
    const std::vector<float> row = input.at("logits");
    const std::vector<TokenId> recent_tokens = input.at("recent_tokens");
    const std::vector<std::pair<uint64_t, size_t>> draws = input.at("draws");
    SamplingOptions options = parse_options(input.at("options"));
    options.repeat_last_n = options.dry.last_n = static_cast<int>(recent_tokens.size());
    OddTokensOnly odd_tokens_only;
    TokenConstraint* const constraint =
        input.at("options").value("odd_tokens_only", false) ? &odd_tokens_only : nullptr;

    Sampler sampler({}, {}, [](TokenId) { return "a"; });
    std::vector<TokenId> tokens;
    std::vector<TokenId> context;
    std::vector<float> logits;
    for (const auto& [seed, position] : draws) {
        options.seed = seed;
        context.resize(position);
        std::ranges::copy_backward(recent_tokens, context.end());
        logits = row;
        tokens.push_back(
            sampler.sample_token(logits, {.options = &options, .context = context, .constraint = constraint}).token);
    }
    return tokens;
}

}  // namespace
}  // namespace runnel

int main() try {
    std::cout << nlohmann::json(runnel::sample_tokens(nlohmann::json::parse(std::cin)));
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
