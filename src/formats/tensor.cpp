#include "formats/tensor.h"

#include <algorithm>
#include <cassert>
#include <cstring>
#include <format>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/file.h"
#include "base/format.h"

namespace runnel {
namespace {

/// Far larger than any real tensor, and small enough that byte sizes cannot overflow.
constexpr int64_t max_tensor_values = int64_t{1} << 40;

/// Values converted per chunk: few enough to fit in the CPU cache and to bound the scratch memory of a large read.
constexpr int64_t values_per_chunk = 1 << 15;

auto allocate_scratch(size_t size) {
    return std::make_unique_for_overwrite<std::byte[]>(size);
}

/// Splits `row_count` rows into chunks and calls body(row offset, chunk row count) for each.
template <typename Body>
void for_each_row_chunk(int64_t row_count, int64_t column_count, const Body& body) {
    const int64_t chunk_rows = std::max<int64_t>(1, values_per_chunk / column_count);
    for (int64_t row = 0; row < row_count; row += chunk_rows) body(row, std::min(chunk_rows, row_count - row));
}

}  // namespace

int64_t Tensor::count_rows() const {
    return std::accumulate(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies());
}

void Tensor::read_floats(int64_t first_row, int64_t row_count, float* out) const {
    if (type == BlockType::F32) return read_rows(first_row, row_count, reinterpret_cast<std::byte*>(out));
    const int64_t column_count = count_columns();
    for_each_row_chunk(row_count, column_count, [&](int64_t offset, int64_t chunk_rows) {
        const auto stored = allocate_scratch(chunk_rows * get_row_bytes());
        read_rows(first_row + offset, chunk_rows, stored.get());
        dequantize(type, stored.get(), {out + offset * column_count, static_cast<size_t>(chunk_rows * column_count)});
    });
}

std::vector<float> Tensor::to_floats() const {
    std::vector<float> values(count_rows() * count_columns());
    read_floats(0, count_rows(), values.data());
    return values;
}

std::string format_shape(const std::vector<int64_t>& shape) {
    return std::format("[{}]", join_items(shape, ", "));
}

Tensor make_file_tensor(std::shared_ptr<const InputFile> file, uint64_t offset, std::string name, BlockType type,
                        std::vector<int64_t> shape) {
    int64_t value_count = 1;
    for (const int64_t size : shape) {
        if (size < 1 || size > max_tensor_values / value_count)
            throw_error("{}: tensor {} has the invalid shape {}", file->get_path().string(), name, format_shape(shape));
        value_count *= size;
    }
    Tensor tensor{std::move(name), type, std::move(shape)};
    const BlockInfo& block = get_block_info(type);
    if (tensor.count_columns() % block.block_size != 0) {
        throw_error("{}: tensor {} has rows of {} values, but {} needs a multiple of {}", file->get_path().string(),
                    tensor.name, tensor.count_columns(), block.name, block.block_size);
    }
    if (offset > file->size() || tensor.size_bytes() > file->size() - offset) {
        throw_error(
            "{} is truncated (an incomplete download?): tensor {} needs {} bytes from byte {}, but the file has {}",
            file->get_path().string(), tensor.name, tensor.size_bytes(), offset, file->size());
    }
    tensor.read_rows = [file = std::move(file), offset, row_bytes = tensor.get_row_bytes()](
                           int64_t first_row, int64_t row_count, std::byte* out) {
        file->read(offset + first_row * row_bytes, {out, row_count * row_bytes});
    };
    return tensor;
}

Tensor make_memory_tensor(std::string name, BlockType type, std::vector<int64_t> shape,
                          std::span<const std::byte> bytes) {
    Tensor tensor{std::move(name), type, std::move(shape)};
    assert(bytes.size() == tensor.size_bytes());
    tensor.read_rows = [copy = std::make_shared<const std::vector<std::byte>>(bytes.begin(), bytes.end()),
                        row_bytes = tensor.get_row_bytes()](int64_t first_row, int64_t row_count, std::byte* out) {
        std::memcpy(out, copy->data() + first_row * row_bytes, row_count * row_bytes);
    };
    return tensor;
}

Tensor slice_rows(const Tensor& tensor, int64_t first_row, int64_t row_count) {
    assert(first_row >= 0 && row_count >= 0 && first_row + row_count <= tensor.count_rows());
    const auto read_rows = [read = tensor.read_rows, first_row](int64_t row, int64_t count, std::byte* out) {
        read(first_row + row, count, out);
    };
    return {tensor.name, tensor.type, {tensor.count_columns(), row_count}, read_rows};
}

Tensor convert_type(const Tensor& tensor, BlockType type) {
    if (type == tensor.type) return tensor;
    if (tensor.count_columns() % get_block_info(type).block_size != 0) {
        throw_error("tensor {} cannot be {}: its rows have {} values, not a multiple of {}", tensor.name,
                    get_block_info(type).name, tensor.count_columns(), get_block_info(type).block_size);
    }
    return {tensor.name, type, tensor.shape, [tensor, type](int64_t first_row, int64_t row_count, std::byte* out) {
                for_each_row_chunk(row_count, tensor.count_columns(), [&](int64_t offset, int64_t chunk_rows) {
                    const size_t size = chunk_rows * tensor.count_columns();
                    const auto values = std::make_unique_for_overwrite<float[]>(size);
                    tensor.read_floats(first_row + offset, chunk_rows, values.get());
                    quantize(type, {values.get(), size}, out + offset * get_stored_size(type, tensor.count_columns()));
                });
            }};
}

Tensor reshape(const Tensor& tensor, std::vector<int64_t> shape) {
    Tensor result{tensor.name, tensor.type, std::move(shape), tensor.read_rows};
    assert(result.size_bytes() == tensor.size_bytes());
    if (result.count_columns() == tensor.count_columns()) return result;
    const size_t row_bytes = result.get_row_bytes();
    result.read_rows = [tensor, row_bytes](int64_t first_row, int64_t row_count, std::byte* out) {
        const size_t old_row_bytes = tensor.get_row_bytes();
        const size_t old_first = first_row * row_bytes / old_row_bytes;
        const size_t old_count = ceil_div<size_t>((first_row + row_count) * row_bytes, old_row_bytes) - old_first;
        const auto rows = allocate_scratch(old_count * old_row_bytes);
        tensor.read_rows(old_first, old_count, rows.get());
        std::memcpy(out, &rows[first_row * row_bytes % old_row_bytes], row_count * row_bytes);
    };
    return result;
}

Tensor stack_matrices(std::vector<Tensor> matrices) {
    const Tensor& reference = matrices.front();
    for (const Tensor& matrix : matrices) {
        if (matrix.shape.size() != 2 || matrix.shape != reference.shape || matrix.type != reference.type) {
            throw_error("tensor {} is {} {}, but it must be a matrix like {}, which is {} {}", matrix.name,
                        get_block_info(matrix.type).name, format_shape(matrix.shape), reference.name,
                        get_block_info(reference.type).name, format_shape(reference.shape));
        }
    }
    Tensor stack{reference.name, reference.type, {reference.shape[0], reference.shape[1], std::ssize(matrices)}};
    stack.read_rows = [sources = std::make_shared<const std::vector<Tensor>>(std::move(matrices))](
                          int64_t first_row, int64_t row_count, std::byte* out) {
        const int64_t matrix_rows = sources->front().count_rows();
        while (row_count > 0) {
            const int64_t chunk_rows = std::min(row_count, matrix_rows - first_row % matrix_rows);
            (*sources)[first_row / matrix_rows].read_rows(first_row % matrix_rows, chunk_rows, out);
            out += chunk_rows * sources->front().get_row_bytes();
            first_row += chunk_rows;
            row_count -= chunk_rows;
        }
    };
    return stack;
}

Tensor permute_for_rope(const Tensor& tensor, int64_t head_size, RopeLayout target) {
    const bool is_vector = tensor.shape.size() == 1;
    const int64_t length = is_vector ? tensor.count_columns() : tensor.count_rows();
    if (head_size < 2 || head_size % 2 != 0 || length % head_size != 0) {
        throw_error("tensor {} has shape {}, which is not divisible into heads of even size {}", tensor.name,
                    format_shape(tensor.shape), head_size);
    }
    if (is_vector) {
        const Tensor unquantized = is_quantized(tensor.type) ? convert_type(tensor, BlockType::F32) : tensor;
        return reshape(permute_for_rope(reshape(unquantized, {1, length}), head_size, target), tensor.shape);
    }
    Tensor result = tensor;
    result.read_rows = [tensor, head_size, target](int64_t first_row, int64_t row_count, std::byte* out) {
        const size_t row_bytes = tensor.get_row_bytes();
        const int64_t half = head_size / 2;
        const auto head = allocate_scratch(head_size * row_bytes);
        for (int64_t row = first_row; row < first_row + row_count; ++row, out += row_bytes) {
            const int64_t i = row % head_size;
            if (row == first_row || i == 0) tensor.read_rows(row - i, head_size, head.get());
            const int64_t source_row = target == RopeLayout::Neox ? 2 * (i % half) + i / half : i / 2 + half * (i % 2);
            std::memcpy(out, &head[source_row * row_bytes], row_bytes);
        }
    };
    return result;
}

}  // namespace runnel
