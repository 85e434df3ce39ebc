#pragma once

#include <string_view>

#include "ops/sampling/sampling_options.h"

// llama-server's sampler names, used by both flags and requests.
namespace runnel {

std::string_view get_sampler_name(SamplerKind kind);

// These functions throw Error for an unknown or repeated sampler.

void add_sampler_by_name(std::string_view name, SamplerOrder& order);
/// Parses a sampler order with one letter per sampler, such as "edskypmxt".
SamplerOrder parse_sampler_letters(std::string_view letters);

}  // namespace runnel
