#pragma once

#include "formats/tensor.h"

namespace runnel {

/// Throws Error, naming the row and column, if `values` (decoded rows from `first_row` on) contains NaN or infinity.
void check_finite(const Tensor& tensor, int64_t first_row, std::span<const float> values);

/// Returns a copy of `tensor` whose read_rows throws Error for NaN or infinity. Checks exponents before decoding.
Tensor add_finite_check(const Tensor& tensor);

}  // namespace runnel
