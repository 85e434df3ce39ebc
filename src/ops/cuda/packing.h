#pragma once

#include "ops/cuda/kernels/arguments.h"

namespace runnel::cuda {

/// Returns the GPU layout of `matrix`, with a scale of 1.
PackedMatrix describe_packed(const Matrix& matrix);

/// Packs `row_count` <= weight_tile_rows rows in GGUF block format into the zero-initialized `tile`. BF16 values are
/// divided by `scale` and stored as F16.
void pack_tile(const Matrix& matrix, float scale, const std::byte* rows, int row_count, std::byte* tile);

}  // namespace runnel::cuda
