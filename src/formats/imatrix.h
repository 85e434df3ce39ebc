#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace runnel {

/// Maps a tensor name to the squared activations of each column, concatenated over experts. Only ratios within one
/// matrix are meaningful. An expert that received no input has zeros.
using ImportanceMatrix = std::map<std::string, std::vector<float>, std::less<>>;

/// Reads a llama-imatrix file in GGUF or legacy format.
ImportanceMatrix read_imatrix(const std::filesystem::path& path);

}  // namespace runnel
