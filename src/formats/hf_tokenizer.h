#pragma once

#include <cstdint>

#include "formats/hf_directory.h"

namespace runnel {

/// Adds the `tokenizer.*` keys for a model whose embedding has `vocab_size` rows.
void add_tokenizer_keys(const HfDirectory& directory, int64_t vocab_size, Metadata& metadata);

}  // namespace runnel
