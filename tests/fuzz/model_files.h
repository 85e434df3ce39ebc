#pragma once

#include <filesystem>
#include <string_view>

#include "formats/checkpoint.h"

namespace runnel {
class Tokenizer;
}

// Helpers for the fuzz targets that read model files.
namespace runnel::fuzz {

/// Writes a file in this process's temporary directory and returns its path.
std::filesystem::path write_temporary_file(std::string_view name, std::string_view bytes);

/// Appends zero bytes to `file`, so that an input needs to contain only a header.
void append_zero_weights(const std::filesystem::path& file);

/// Replaces the files in the temporary directory with those of `input`, a JSON object keyed by standard model file
/// names. A string value is written verbatim; any other value as JSON, or as a safetensors header with zero weights. If
/// `input` is not a JSON object, it is written to the file `fallback_name`.
std::filesystem::path write_model_directory(std::string_view input, std::string_view fallback_name);

/// Reads from every tensor, and checks the model and its tokenizer as `runnel inspect` does.
void check_checkpoint(const Checkpoint& model);

/// Checks that decoding inverts encoding, except for bytes that the vocabulary cannot encode.
void check_round_trip(const Tokenizer& tokenizer, std::string_view text);

}  // namespace runnel::fuzz
