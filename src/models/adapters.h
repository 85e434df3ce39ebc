#pragma once

#include <cstdint>

#include "formats/adapter_file.h"
#include "models/decoder.h"
#include "models/vision_weights.h"

namespace runnel {

/// Adds the adapter's LoRA weights to the model's matrices and returns their approximate size in bytes. With a null
/// `backend`, only validates and measures. Throws Error naming the tensor if the adapter does not match the model.
/// `tower` is null if none is loaded, and LoRA weights for it are then an Error.
int64_t attach_adapter(const AdapterFile& adapter, int adapter_index, DecoderWeights& model, VisionWeights* tower,
                       Backend* backend);

/// Returns true if a tensor with this GGUF name belongs to the vision tower or its projector.
bool is_tower_tensor(std::string_view name);

}  // namespace runnel
