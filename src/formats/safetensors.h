#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/json_node.h"
#include "formats/tensor.h"

namespace runnel {

/// The limit that the safetensors format specifies. A file starts with an 8-byte header size and then the JSON header.
constexpr uint64_t max_safetensors_header_bytes = 100'000'000;

/// Throws Error if the dtypes or tensor names in `header` indicate quantized weights.
void reject_quantized_tensors(const JsonNode& header);

/// Returns the file's tensors with their original names and with shapes in GGUF order. Skips BOOL masks.
std::vector<Tensor> read_safetensors(const std::filesystem::path& path);

}  // namespace runnel
