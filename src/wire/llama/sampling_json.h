#pragma once

#include <charconv>
#include <format>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "service/sampler_names.h"

namespace runnel::llama {

/// Serializes `sampling` under the request field names.
inline Json serialize_sampling(const SamplingOptions& sampling) {
    // Returns the double with the same shortest decimal form, so that JSON shows 0.1 and not 0.10000000149.
    const auto to_double = [](float value) {
        const std::string text = std::format("{}", value);
        double widened = value;
        std::from_chars(text.data(), text.data() + text.size(), widened);
        return widened;
    };
    Json order = Json::array();
    for (const SamplerKind kind : sampling.order) order.push_back(get_sampler_name(kind));
    return {{"temperature", to_double(sampling.temperature)},
            {"top_k", sampling.top_k},
            {"top_p", to_double(sampling.top_p)},
            {"min_p", to_double(sampling.min_p)},
            {"repeat_penalty", to_double(sampling.repeat_penalty)},
            {"repeat_last_n", sampling.repeat_last_n},
            {"frequency_penalty", to_double(sampling.frequency_penalty)},
            {"presence_penalty", to_double(sampling.presence_penalty)},
            {"typical_p", to_double(sampling.typical_p)},
            {"top_n_sigma", to_double(sampling.top_n_sigma)},
            {"xtc_probability", to_double(sampling.xtc.probability)},
            {"xtc_threshold", to_double(sampling.xtc.threshold)},
            {"dry_multiplier", to_double(sampling.dry.multiplier)},
            {"dry_base", to_double(sampling.dry.base)},
            {"dry_allowed_length", sampling.dry.allowed_length},
            {"dry_penalty_last_n", sampling.dry.last_n},
            {"dry_sequence_breakers", sampling.dry.breakers},
            {"samplers", order}};
}

}  // namespace runnel::llama
