#include <cmath>

#include "base/error.h"
#include "ops/fixture.h"

namespace runnel {
namespace {

class Lora : public OpsTest {
protected:
    void SetUp() override {
        if (backend.get_capabilities().uses_host_memory) return;
        EXPECT_THROW(backend.load_lora(make_lora_tensor(32, 4, 1), make_lora_tensor(4, 32, 1), 1), Error);
        GTEST_SKIP() << "the GPU backend does not support LoRA";
    }

    /// Returns random values that are exact in F16, multiplied by `scale`.
    Tensor make_lora_tensor(int column_count, int row_count, float scale) {
        std::vector<float> values = make_random_tensor(BlockType::F16, {column_count, row_count}, 1).to_floats();
        for (float& value : values) value *= scale;
        return make_memory_tensor("lora", BlockType::F32, {column_count, row_count}, std::as_bytes(std::span(values)));
    }

    TestMatrix run_matmul(TestMatrix& x, const Matrix& matrix, std::span<const runnel::SequenceSlice> slices) {
        TestMatrix out = make_zeros(x.row_count, matrix.row_count);
        backend.set_lora_batch(slices);
        backend.project(x.get_device_rows(), {{matrix, out.get_device_rows()}});
        return out;
    }

    /// Compares the batched result with a double-precision reference and with each row computed in a batch of one.
    void check_lora(BlockType type, int column_count, int output_size, int rank) {
        constexpr float tiny_scale = 0x1p-30F;  // far below F16's range
        const Tensor lora_a = make_lora_tensor(column_count, rank, 1);
        const Tensor lora_b = make_lora_tensor(rank, output_size, tiny_scale);
        Matrix matrix = backend.load_matrix(make_random_tensor(type, {column_count, output_size}, 1));
        std::array loras{backend.load_lora(lora_a, lora_b, 0.5F / tiny_scale)};
        loras[0].adapter_index = 1;
        matrix.loras = loras;
        const std::vector<std::vector<float>> scales{{7, 1}, {}, {0, -3}, {0, -3}, {7, 0}};
        std::vector<runnel::SequenceSlice> slices;
        int row_count = 0;
        for (const int count : {1, 2, 19, 90, 3}) {
            slices.push_back({.first_row = row_count, .row_count = count, .adapter_scales = scales[slices.size()]});
            row_count += count;
        }
        TestMatrix x = make_random_matrix(row_count, column_count);
        TestMatrix base = run_matmul(x, matrix, {});
        TestMatrix adapted = run_matmul(x, matrix, slices);
        for (const runnel::SequenceSlice& slice : slices) {
            const double scale = slice.adapter_scales.empty() ? 0 : 0.5 / tiny_scale * slice.adapter_scales[1];
            // The error bound for float32 sums of this magnitude, with one rounding per term.
            const double tolerance =
                std::abs(scale) * tiny_scale * std::sqrt(column_count * rank) * (column_count + rank) * 0x1p-23;
            for (int row = slice.first_row; row < slice.first_row + slice.row_count; ++row) {
                const std::vector<double> input(x[row].begin(), x[row].end());
                const auto delta =
                    compute_reference_matmul(lora_b.to_floats(), compute_reference_matmul(lora_a.to_floats(), input));
                for (int i = 0; i < output_size; ++i)
                    ASSERT_NEAR(adapted.at(row, i), base.at(row, i) + scale * delta[i], tolerance) << row << ", " << i;
                TestMatrix single_row = make_zeros(1, column_count);
                std::ranges::copy(x[row], single_row[0].begin());
                const runnel::SequenceSlice single_slice{.row_count = 1, .adapter_scales = slice.adapter_scales};
                ASSERT_TRUE(std::ranges::equal(run_matmul(single_row, matrix, {&single_slice, 1})[0], adapted[row]))
                    << row;
            }
        }
    }
};

TEST_P(Lora, AppliesPerRowAdapterScale) {
    check_lora(BlockType::Q4_0, 96, 64, 16);
    check_lora(BlockType::F32, 31, 33, 1);
    check_lora(BlockType::F16, 77, 5, 35);
}

INSTANTIATE_TEST_SUITE_P(EachDevice, Lora, testing::ValuesIn(list_test_devices()), get_device_name);

}  // namespace
}  // namespace runnel
