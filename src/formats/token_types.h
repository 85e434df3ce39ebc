#pragma once

#include <cstdint>

/// The values of GGUF's `tokenizer.ggml.token_type`.
namespace runnel::token_types {

constexpr int32_t normal = 1;
constexpr int32_t unknown = 2;  ///< the <unk> token
constexpr int32_t control = 3;
constexpr int32_t user_defined = 4;
constexpr int32_t unused = 5;

}  // namespace runnel::token_types
