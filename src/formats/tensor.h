#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "formats/block_types.h"

namespace runnel {

class InputFile;

/// A tensor's description and a function that reads its rows on demand. Copies are cheap and keep the file open.
struct Tensor {
    std::string name;
    BlockType type = BlockType::F32;
    /// In GGUF order: shape[0] is the contiguous dimension, and the product of the others is the row count.
    std::vector<int64_t> shape;
    /// Copies `row_count` rows in their stored type, starting at `first_row`, to `out`. Thread-safe.
    std::function<void(int64_t first_row, int64_t row_count, std::byte* out)> read_rows;

    int64_t count_columns() const { return shape.front(); }
    int64_t count_rows() const;
    size_t get_row_bytes() const { return get_stored_size(type, count_columns()); }
    size_t size_bytes() const { return get_row_bytes() * count_rows(); }

    /// Dequantizes `row_count` rows, starting at `first_row`, to `out`.
    void read_floats(int64_t first_row, int64_t row_count, float* out) const;

    /// Dequantizes the entire tensor. Intended for small tensors.
    std::vector<float> to_floats() const;
};

/// Returns text such as "[2048, 65536]".
std::string format_shape(const std::vector<int64_t>& shape);

/// Returns the tensor stored at byte `offset`. Throws Error if `shape` is invalid or the file is too short.
Tensor make_file_tensor(std::shared_ptr<const InputFile> file, uint64_t offset, std::string name, BlockType type,
                        std::vector<int64_t> shape);

/// Returns a tensor that owns a copy of `bytes`.
Tensor make_memory_tensor(std::string name, BlockType type, std::vector<int64_t> shape,
                          std::span<const std::byte> bytes);

/// Returns rows [first_row, first_row + row_count) as a matrix.
Tensor slice_rows(const Tensor& tensor, int64_t first_row, int64_t row_count);

/// Returns a tensor that converts the rows of `tensor` to `type` as they are read.
Tensor convert_type(const Tensor& tensor, BlockType type);

/// Returns the same data with a new `shape`, which must have the same number of values.
Tensor reshape(const Tensor& tensor, std::vector<int64_t> shape);

/// Stacks `matrices` along a new outermost dimension. Throws Error if their shapes or types differ.
Tensor stack_matrices(std::vector<Tensor> matrices);

enum class RopeLayout { Interleaved, Neox };

/// Permutes the rows of a Q or K projection (or the values of a vector) within each head, so that RoPE with the
/// `target` layout gives the same attention scores as the other layout did before.
Tensor permute_for_rope(const Tensor& tensor, int64_t head_size, RopeLayout target);

}  // namespace runnel
