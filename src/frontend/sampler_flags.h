#pragma once

#include "frontend/flags.h"
#include "service/service_options.h"

namespace runnel {

/// Declares llama-server's flags for the sampling parameters and the sampler order.
void declare_sampler_flags(Flags& flags, SamplingOverrides& sampling);

}  // namespace runnel
