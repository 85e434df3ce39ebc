#pragma once

#include <vector>

#include "base/arena.h"
#include "ops/backend.h"
#include "ops/cpu/packed_rows.h"

namespace runnel::cpu {

LoraWeights pack_lora(Arena& arena, const Tensor& lora_a, const Tensor& lora_b, float scale);

/// Applies LoRA adapters to the matmuls of a batch. shrink() first multiplies the rows by lora_a; expand_and_add() then
/// applies lora_b one output tile at a time, while the matmul's sums are in cache.
class LoraBatch {
public:
    LoraBatch(const Kernels& kernels, ThreadPool& pool, Memory& memory)
        : kernels_(kernels), pool_(pool), reduced_(memory) {}

    void set_slices(std::span<const SequenceSlice> slices);
    bool has_adapters() const { return !slices_.empty(); }
    bool may_apply_to(const Matrix& matrix) const { return !slices_.empty() && !matrix.loras.empty(); }

    /// Multiplies `x` by lora_a of each non-null matrix, replacing the results of the previous call.
    void shrink(ConstRows x, std::span<const Matrix* const> matrices);
    /// Looks up `ids` in lora_a of an embedding table, replacing the results of the previous call.
    void shrink(std::span<const TokenId> ids, const Matrix& table);

    /// Adds the terms of a matrix passed to shrink() to `sums`, [block row][32], in adapter order. Thread-safe.
    void expand_and_add(const Matrix& matrix, int output_tile, const RowBlock& block, float* sums) const;

private:
    /// One adapter's contribution to consecutive rows that have the same scale.
    struct Term {
        const LoraWeights* lora;
        const Matrix* matrix;
        int first_row;
        int row_count;
        float scale;
        float* reduced = nullptr;  ///< [row][rank]
    };

    void build_terms(std::span<const Matrix* const> matrices);

    const Kernels& kernels_;
    ThreadPool& pool_;
    std::vector<SequenceSlice> slices_;  ///< only the slices that have adapter scales
    std::vector<LoraShrinkArgs> tasks_;
    std::vector<Term> terms_;
    Scratch<float> reduced_;
};

}  // namespace runnel::cpu
