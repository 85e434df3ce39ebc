#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "formats/tensor.h"

namespace runnel {

/// LoRA matrices that add scale * lora_b * lora_a * x to a matmul. For the embedding, x is a one-hot token vector.
struct LoraTensors {
    Tensor lora_a;  ///< shape [input size, rank]
    Tensor lora_b;  ///< shape [rank, output size]
    float scale = 1;
};

/// A LoRA adapter to apply at run time without merging. Uses GGUF names and shapes for every file format.
struct AdapterFile {
    std::filesystem::path path;
    std::map<std::string, LoraTensors> pairs;   ///< keyed by the base model's tensor name
    RopeLayout rope_layout = RopeLayout::Neox;  ///< the output order of the Q and K projections
};

/// Opens a GGUF adapter or PEFT directory for `architecture`. Throws Error if it has tensors other than LoRA pairs.
AdapterFile open_adapter(const std::filesystem::path& path, const std::string& architecture);

}  // namespace runnel
