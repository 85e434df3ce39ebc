#pragma once

#include "formats/checkpoint.h"
#include "ops/sampling/sampling_options.h"

namespace runnel {

/// Returns Liquid AI's recommended settings for the model, overridden by the file's `general.sampling` keys. Files do
/// not identify their model, so it is inferred from the dimensions, the names and path, and the chat template.
SamplingOptions get_default_sampling(const Checkpoint& model, int vocab_size, bool has_vision_tower);

}  // namespace runnel
