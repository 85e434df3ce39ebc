#pragma once

#include <filesystem>

#include "formats/hf_directory.h"

namespace runnel {

/// Merges the PEFT adapter in the directory `adapter` into `model`. Rows are merged lazily, in float32, as they are
/// read. Tokenizer and template files in `adapter` override those of the model.
void merge_lora(HfDirectory& model, const std::filesystem::path& adapter);

}  // namespace runnel
