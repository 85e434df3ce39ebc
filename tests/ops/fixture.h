#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "base/half.h"
#include "ops/cpu/cpu_backend.h"
#include "ops/gpu.h"
#include "support/gpu_switch.h"

namespace runnel {

/// A portable emulation of the AVX-512 VNNI kernels: 16 lanes and 32-bit partial sums.
extern const cpu::Kernels emulated_kernels;

/// Activations that get_device_rows() uploads and get_values() downloads on demand.
class TestMatrix {
public:
    TestMatrix(Memory& memory, int rows, int columns)
        : row_count(rows), column_count(columns), memory_(memory), values_(static_cast<size_t>(rows) * columns) {}

    TestMatrix clone() {
        TestMatrix result(memory_, row_count, column_count);
        result.get_values() = get_values();
        return result;
    }

    Rows get_device_rows() {
        const Rows rows = buffer_.resize(row_count, column_count);
        if (!std::exchange(is_on_device_, true)) memory_.upload(rows.data, values_.data(), rows.size_bytes());
        return rows;
    }

    std::vector<float>& get_values() {
        if (is_on_device_) memory_.download(values_.data(), get_device_rows().data, get_device_rows().size_bytes());
        is_on_device_ = false;
        return values_;
    }

    std::span<float> operator[](int row) { return std::span(get_values()).subspan(row * column_count, column_count); }
    float& at(int row, int column) { return get_values()[row * column_count + column]; }

    const int row_count;
    const int column_count;

private:
    Memory& memory_;
    std::vector<float> values_;
    RowBuffer buffer_{memory_};
    bool is_on_device_ = false;
};

/// A CPU kernel set, or null for the GPU.
using TestedDevice = const cpu::Kernels*;

/// Runs a test with each supported instruction set, with emulated_kernels, and on the GPU if should_test_gpu().
class OpsTest : public testing::TestWithParam<TestedDevice> {
protected:
    /// If `is_batch_invariant` is false, a GPU uses cuBLASLt for large batches.
    explicit OpsTest(bool is_batch_invariant = true) : owned_backend(create_backend(3, is_batch_invariant)) {}

    static std::unique_ptr<Backend> create_backend(int thread_count, bool is_batch_invariant = true) {
        return GetParam() == nullptr ? create_gpu_backend({thread_count, is_batch_invariant})
                                     : std::make_unique<CpuBackend>(thread_count, *GetParam());
    }

    TestMatrix make_zeros(int row_count, int column_count) { return {backend.get_memory(), row_count, column_count}; }

    TestMatrix make_random_matrix(int row_count, int column_count, float std_dev = 1) {
        TestMatrix matrix = make_zeros(row_count, column_count);
        std::normal_distribution<float> normal(0, std_dev);
        for (float& value : matrix.get_values()) value = normal(random);
        return matrix;
    }

    /// Returns a tensor that reads from `bytes`, which are in the file format of `type`.
    static Tensor make_tensor(BlockType type, std::vector<int64_t> shape, std::vector<std::byte> bytes) {
        const size_t row_bytes = get_stored_size(type, shape[0]);
        return {"test", type, std::move(shape),
                [bytes = std::move(bytes), row_bytes](int64_t first, int64_t count, std::byte* out) {
                    std::memcpy(out, &bytes[first * row_bytes], count * row_bytes);
                }};
    }

    Tensor make_random_tensor(BlockType type, std::vector<int64_t> shape, float std_dev) {
        int64_t count = 1;
        for (const int64_t size : shape) count *= size;
        std::vector<std::byte> bytes(get_stored_size(type, count));
        quantize(type, make_random_matrix(1, static_cast<int>(count), std_dev).get_values(), bytes.data());
        return make_tensor(type, std::move(shape), std::move(bytes));
    }

    std::mt19937 random{7};  // NOLINT(bugprone-random-generator-seed): tests must be reproducible
    std::unique_ptr<Backend> owned_backend;
    Backend& backend = *owned_backend;
};

/// Appends the GPU to `devices` if should_test_gpu().
inline std::vector<TestedDevice> append_gpu(std::vector<TestedDevice> devices) {
    if (should_test_gpu()) devices.push_back(nullptr);
    return devices;
}

inline std::vector<TestedDevice> list_test_devices() {
    std::vector<TestedDevice> devices = cpu::list_supported_kernels();
    devices.push_back(&emulated_kernels);
    return append_gpu(devices);
}

inline std::string get_device_name(const testing::TestParamInfo<TestedDevice>& info) {
    std::string name(info.param != nullptr ? info.param->name : "gpu");
    std::replace(name.begin(), name.end(), '-', '_');
    return name;
}

/// Returns the L2 norm of actual - expected divided by the L2 norm of `expected`.
inline double compute_relative_error(std::span<const float> actual, std::span<const double> expected) {
    double squared_error = 0;
    for (size_t i = 0; i < actual.size(); ++i) squared_error += std::pow(actual[i] - expected[i], 2);
    return std::sqrt(squared_error / std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0));
}

/// Returns matrix * x in double precision. `matrix` is row-major.
inline std::vector<double> compute_reference_matmul(std::span<const float> matrix, std::span<const double> x) {
    std::vector<double> out(matrix.size() / x.size());
    for (size_t i = 0; i < out.size(); ++i) {
        for (size_t k = 0; k < x.size(); ++k) out[i] += matrix[i * x.size() + k] * x[k];
    }
    return out;
}

}  // namespace runnel
