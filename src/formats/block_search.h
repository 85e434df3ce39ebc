#pragma once

#include <span>

#include "formats/fitted_block.h"

namespace runnel {

/// Searches the scales that minimize the squared error of each block of `values`, and quantizes the values with them.
/// `importance` weights the errors; it may be empty, and repeats if shorter than `values`. `type` must be Q4_0, Q5_0,
/// Q5_1, Q8_0, Q4_K, Q5_K or Q6_K.
void fit_blocks(BlockType type, std::span<const float> values, std::span<const float> importance,
                std::span<FittedBlock> blocks);

/// Quantizes `values` with fit_blocks and writes the packed blocks to `blocks`.
void quantize_by_search(BlockType type, std::span<const float> values, std::span<const float> importance,
                        std::byte* blocks);

}  // namespace runnel
