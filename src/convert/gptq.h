#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "base/thread_pool.h"
#include "formats/tensor.h"

namespace runnel {

/// The sum of the outer products of a matrix's input vectors x.
struct Hessian {
    /// Row-major; element [i][j], for j <= i, is the sum of x[i] * x[j]. All elements are finite.
    std::vector<float> values;
    int64_t token_count = 0;
};

/// Quantizes `matrix` into `blocks` with GPTQ (Frantar et al., 2022): columns are rounded one at a time, and the
/// remaining columns compensate for the error. The output does not depend on the thread count. Calls `on_progress` with
/// the completed fraction, on the calling thread.
void quantize_gptq(const Tensor& matrix, BlockType type, const Hessian& hessian, ThreadPool& pool,
                   const std::function<void(double)>& on_progress, std::byte* blocks);

}  // namespace runnel
