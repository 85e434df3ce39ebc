#pragma once

#include <cstdint>

#include "engine/engine_options.h"

namespace runnel::batch {

/// Returns a CRC-32 of evenly spaced samples of the model's GGUF or safetensors files, and of each adapter's files and
/// scale. The value is independent of the paths. Result ids of version 1 store it, so it must not change.
uint32_t compute_v1_model_checksum(const ModelFiles& files);

}  // namespace runnel::batch
