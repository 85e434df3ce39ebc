#pragma once

#include <span>
#include <vector>

#include "ops/cpu/kernels.h"
#include "ops/memory.h"

namespace runnel::cpu {

/// Activation rows that are multiplied together by each output tile of weights.
struct RowBlock {
    int first_row;
    int row_count;
    int stack_index = 0;  ///< the expert, if the matrix is a stack
};

/// Splits `range` evenly into blocks that stay in the L2 cache while the weights are streamed, and appends them.
void append_row_blocks(const Kernels& kernels, std::vector<RowBlock>& blocks, RowBlock range, InputFormat format,
                       int column_count);

/// Activations in a matmul kernel's input format, laid out as [block][group][row].
class PackedRows {
public:
    PackedRows(const Kernels& kernels, Memory& memory) : kernels_(kernels), storage_(memory) {}

    void reset(InputFormat format, int row_count, int column_count);

    /// Packs `values` into row `row` of `block`, starting at group `first_group`. Zero-pads a partial last group.
    void pack_row(const RowBlock& block, int row, int first_group, std::span<const float> values);

    int get_group_count() const { return group_count_; }
    std::byte* data(const RowBlock& block) const { return data_ + group_bytes_ * group_count_ * block.first_row; }

private:
    const Kernels& kernels_;
    InputFormat format_ = InputFormat::Float32;
    int group_count_ = 0;
    size_t group_bytes_ = 0;
    Scratch<std::byte> storage_;
    std::byte* data_ = nullptr;
};

}  // namespace runnel::cpu
