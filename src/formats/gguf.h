#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "formats/checkpoint.h"

namespace runnel {

constexpr std::string_view gguf_magic = "GGUF";
constexpr uint64_t gguf_default_alignment = 32;

/// Reads the header of a GGUF file, or the headers of all shards if the file belongs to a split model.
Checkpoint read_gguf(const std::filesystem::path& path);

}  // namespace runnel
