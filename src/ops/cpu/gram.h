#pragma once

#include "base/thread_pool.h"
#include "ops/cpu/packed_rows.h"
#include "ops/rows.h"

namespace runnel::cpu {

/// Accumulates the Gram matrix of activations with the float kernel. Bit-identical for every thread count.
class GramAccumulator {
public:
    GramAccumulator(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

    /// gram[i][j] += the sum over rows of x[row][i] * x[row][j], for j <= i. Values above the diagonal are unspecified.
    void add_rows(ConstRows x, Rows gram);

private:
    void add_slice(ConstRows x, Rows gram);

    const Kernels& kernels_;
    ThreadPool& pool_;
    HostMemory memory_;
    RowBuffer transposed_{memory_};
    Scratch<std::byte> packed_weights_{memory_};
    PackedRows packed_input_{kernels_, memory_};
};

}  // namespace runnel::cpu
