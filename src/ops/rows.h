#pragma once

#include <cstddef>
#include <span>

#include "ops/memory.h"

namespace runnel {

/// A non-owning view of contiguous row-major activations. Views passed to a Backend point into its device memory.
template <typename Value>
struct BasicRows {
    Value* data = nullptr;
    int row_count = 0;
    int column_count = 0;

    size_t size() const { return static_cast<size_t>(row_count) * column_count; }
    size_t size_bytes() const { return size() * sizeof(Value); }
    std::span<Value> operator[](int row) const {
        return {data + static_cast<size_t>(row) * column_count, size_t(column_count)};
    }
    BasicRows slice(int first_row, int count) const { return {(*this)[first_row].data(), count, column_count}; }
    operator BasicRows<const Value>() const { return {data, row_count, column_count}; }
};

using Rows = BasicRows<float>;
using ConstRows = BasicRows<const float>;

/// Rows that own their device memory. Unlike a RowBuffer, they are not freed by Memory::release_scratch().
struct OwnedRows {
    OwnedRows() = default;
    OwnedRows(Memory& memory, int row_count, int column_count)
        : buffer(memory, sizeof(float) * row_count * column_count),
          rows{buffer.data<float>(), row_count, column_count} {}

    Buffer buffer;
    Rows rows;
};

/// Scratch storage for activations. Grows to the largest requested shape.
class RowBuffer {
public:
    explicit RowBuffer(Memory& memory) : values_(memory) {}

    /// Returns a view with unspecified content.
    Rows resize(int row_count, int column_count) {
        return {values_.reserve(static_cast<size_t>(row_count) * column_count), row_count, column_count};
    }

private:
    Scratch<float> values_;
};

}  // namespace runnel
