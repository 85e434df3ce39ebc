#include <cmath>
#include <numeric>

#include "ops/fixture.h"

namespace runnel {
namespace {

using enum BlockType;

constexpr std::array quantized_types{Q4_0,   Q4_1,  Q5_0,  Q5_1,    Q8_0,   Q2_K,  Q3_K,    Q4_K,  Q5_K,
                                     Q6_K,   IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL,
                                     IQ4_XS, MXFP4, NVFP4, TQ1_0,   TQ2_0,  Q1_0,  Q2_0};

/// Returns the byte offsets of a block's F16 fields.
std::vector<int> get_scale_offsets(BlockType type) {
    if (type == Q4_1 || type == Q5_1 || type == Q4_K || type == Q5_K) return {0, 2};
    if (type == Q2_K) return {80, 82};
    if (type == Q3_K || type == Q6_K || type == TQ1_0 || type == TQ2_0) return {get_block_info(type).block_bytes - 2};
    return type == MXFP4 || type == NVFP4 || type == IQ1_M ? std::vector<int>() : std::vector{0};
}

class Matmul : public OpsTest {
protected:
    /// Codes and factors are random, or `fill` if it is set. Scales have either sign, and some are subnormal.
    Tensor make_random_blocks(BlockType type, int column_count, int row_count, std::optional<uint8_t> fill = {}) {
        std::vector<std::byte> bytes(get_stored_size(type, int64_t{column_count} * row_count));
        for (std::byte& byte : bytes) byte = std::byte(fill.value_or(random()));
        for (size_t block_offset = 0; block_offset < bytes.size(); block_offset += get_block_info(type).block_bytes) {
            if (type == MXFP4) bytes[block_offset] = std::byte(118 + random() % 8);
            for (int i = 0; type == NVFP4 && i < 4; ++i) bytes[block_offset + i] = std::byte(random() % 40);
            if (type == IQ1_M) bytes[block_offset + 55] &= std::byte(0x9F);  // the high bits of the scale
            for (const int offset : get_scale_offsets(type)) {
                const auto scale = static_cast<Half>(random() % 0x2800 | (random() & 0x8000));
                std::memcpy(&bytes[block_offset + offset], &scale, sizeof scale);
            }
        }
        return make_tensor(type, {column_count, row_count}, std::move(bytes));
    }

    /// Returns rows that quantize to 8 bits exactly: each group holds integers up to 127 times a power of two.
    TestMatrix make_exact_rows(int row_count, int column_count) {
        TestMatrix x = make_zeros(row_count, column_count);
        for (size_t i = 0; i < x.get_values().size(); ++i) {
            const int code = i % 32 == i / 32 % 32 ? -127 : static_cast<int>(random() % 255) - 127;
            x.get_values()[i] = std::ldexp(static_cast<float>(code), static_cast<int>(i / 32 % 3) - 7);
        }
        return x;
    }

    /// Rounds to about std_dev / 256, so that int16 quantization is exact for both weights and activations.
    static TestMatrix round_coarsely(TestMatrix matrix, float std_dev) {
        for (float& value : matrix.get_values())
            value = std::ldexp(std::round(std::ldexp(value, 8 - std::ilogb(std_dev))), std::ilogb(std_dev) - 8);
        return matrix;
    }

    Tensor make_coarse_tensor(BlockType type, int column_count, int row_count, float std_dev) {
        std::vector<std::byte> bytes(get_stored_size(type, int64_t{column_count} * row_count));
        quantize(type, round_coarsely(make_random_matrix(row_count, column_count, std_dev), std_dev).get_values(),
                 bytes.data());
        return make_tensor(type, {column_count, row_count}, std::move(bytes));
    }

    static bool uses_int16_input(BlockType type) {
        return GetParam() != nullptr && GetParam()->get_matmul_kernel(type).input_format == cpu::InputFormat::Int16;
    }

    /// The tolerance per term is `x_error` times its weight, plus a few ulps of the largest weight, because the kernels
    /// add a zero point to the codes and subtract it again.
    void expect_matches_reference(const Tensor& tensor, TestMatrix x, double x_error = 0) {
        const std::vector<float> weights = tensor.to_floats();
        const Matrix matrix = backend.load_matrix(tensor);
        TestMatrix out = make_zeros(x.row_count, matrix.row_count);
        backend.project(x.get_device_rows(), {{matrix, out.get_device_rows()}});
        for (int row = 0; row < x.row_count; ++row) {
            const std::vector<double> input(x[row].begin(), x[row].end());
            const std::vector<double> expected = compute_reference_matmul(weights, input);
            const double input_sum =
                std::accumulate(input.begin(), input.end(), 0.0, [](double s, double v) { return s + std::abs(v); });
            for (int i = 0; i < matrix.row_count; ++i) {
                double max_weight = 0;
                double weight_sum = 0;
                for (int k = 0; k < x.column_count; ++k) {
                    max_weight = std::max<double>(max_weight, std::abs(weights[i * x.column_count + k]));
                    weight_sum += std::abs(weights[i * x.column_count + k]);
                }
                ASSERT_NEAR(out.at(row, i), expected[i], 0x1p-20 * max_weight * input_sum + x_error * weight_sum)
                    << get_block_info(tensor.type).name << ", row " << row << " of " << x.row_count << ", output " << i;
            }
        }
    }
};

TEST_P(Matmul, QuantizedTypesMatchReference) {
    for (const BlockType type : quantized_types) {
        const int block_size = get_block_info(type).block_size;
        for (const auto& [block_count, output_count, row_count] : {std::array{1, 1, 1}, {3, 33, 2}, {2, 31, 7}}) {
            expect_matches_reference(make_random_blocks(type, block_count * block_size, output_count),
                                     make_exact_rows(row_count, block_count * block_size));
        }
    }
}

/// The rows are long enough for each warp of a GPU block to run several iterations.
TEST_P(Matmul, LongRowsMatchReference) {
    expect_matches_reference(make_random_blocks(Q4_0, 2336, 3), make_exact_rows(9, 2336));
    expect_matches_reference(make_random_blocks(Q6_K, 2304, 3), make_exact_rows(1, 2304));
    expect_matches_reference(make_coarse_tensor(BF16, 2305, 3, 1), round_coarsely(make_random_matrix(2, 2305), 1));
}

/// A GPU stores BF16 weights as F16 multiples of a power of two.
TEST_P(Matmul, Bf16WeightsOutsideF16RangeMatchReference) {
    for (const float deviation : {0x1p-40F, 0x1p30F}) {
        expect_matches_reference(make_coarse_tensor(BF16, 64, 5, deviation),
                                 round_coarsely(make_random_matrix(2, 64), 1));
    }
}

TEST_P(Matmul, AppliesInputNorm) {
    const Tensor tensor = make_random_tensor(backend.get_capabilities().uses_host_memory ? F32 : F16, {200, 5},
                                             0.1F);  // unquantized input
    const std::vector<float> norm_weight = make_random_matrix(1, 200).get_values();
    TestMatrix x = make_random_matrix(10, 200, 1e5);  // outside the F16 range
    TestMatrix out = make_zeros(10, 5);
    backend.project({x.get_device_rows(), {backend.upload_constant(norm_weight), 1e9F}},
                    {{backend.load_matrix(tensor), out.get_device_rows()}});
    for (int row = 0; row < x.row_count; ++row) {
        std::vector<double> input(x[row].begin(), x[row].end());
        const double scale =
            1 / std::sqrt(std::inner_product(input.begin(), input.end(), input.begin(), 0.0) / 200 + 1e9);
        for (int k = 0; k < 200; ++k) input[k] *= scale * norm_weight[k];
        const std::vector<double> expected = compute_reference_matmul(tensor.to_floats(), input);
        for (int i = 0; i < 5; ++i) EXPECT_NEAR(out.at(row, i), expected[i], 1e-5);
    }
}

TEST_P(Matmul, ExtremeCodesDoNotOverflow) {
    for (const BlockType type : quantized_types) {
        for (const uint8_t fill : {0x00, 0x7F, 0x80, 0xFF}) {
            TestMatrix x = make_zeros(4, 256);
            for (int i = 0; i < 4 * 256; ++i) x.get_values()[i] = i / 256 % 2 == 0 ? 127 : -127;
            expect_matches_reference(make_random_blocks(type, 256, 2, fill), x.clone());
        }
    }
}

TEST_P(Matmul, RoundsActivationsToNearest) {
    TestMatrix x = make_zeros(3, 32);
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (size_t i = 0; i < x.get_values().size(); ++i) x.get_values()[i] = i % 32 == 5 ? 1 : uniform(random);
    // With the identity as weights, each output is one activation.
    TestMatrix identity = make_zeros(32, 32);
    for (int i = 0; i < 32; ++i) identity.at(i, i) = 127;
    std::vector<std::byte> bytes(get_stored_size(Q8_0, 32 * 32));
    quantize(Q8_0, identity.get_values(), bytes.data());
    expect_matches_reference(make_tensor(Q8_0, {32, 32}, bytes), x.clone(), 0.5 / 127);
    expect_matches_reference(make_tensor(Q8_0, {32, 32}, bytes), make_zeros(1, 32));
}

/// The baseline is llama.cpp, which rounds the activations of a 16-bit matmul to F16.
TEST_P(Matmul, SixteenBitErrorIsBelowF16InputRounding) {
    constexpr int column_count = 1024;
    for (const BlockType type : {F16, BF16}) {
        for (const float magnitude : {0x1p-10F, 1.0F, 0x1p7F}) {
            const Tensor tensor = make_random_tensor(type, {column_count, 64}, magnitude / 16);
            TestMatrix x = make_random_matrix(4, column_count, magnitude);
            for (int i = 0; i < 4 * column_count; i += 97) x.get_values()[i] *= 50;  // simulates outliers
            TestMatrix out = make_zeros(x.row_count, 64);
            backend.project(x.get_device_rows(), {{backend.load_matrix(tensor), out.get_device_rows()}});
            double squared_error = 0;
            double f16_squared_error = 0;
            for (int row = 0; row < x.row_count; ++row) {
                std::vector<double> input(x[row].begin(), x[row].end());
                const std::vector<double> exact = compute_reference_matmul(tensor.to_floats(), input);
                for (double& value : input) value = half_to_float(float_to_half(static_cast<float>(value)));
                const std::vector<double> rounded = compute_reference_matmul(tensor.to_floats(), input);
                for (int i = 0; i < out.column_count; ++i) {
                    squared_error += std::pow(out.at(row, i) - exact[i], 2);
                    f16_squared_error += std::pow(rounded[i] - exact[i], 2);
                }
            }
            EXPECT_LT(squared_error, f16_squared_error / 2) << get_block_info(type).name << " of size " << magnitude;
        }
    }
}

/// Parallel vectors with L2 norms on both sides of a power of two come closest to overflowing the 32-bit sums.
TEST_P(Matmul, Int16SumsDoNotOverflow) {
    for (const int filled_count : {1, 2, 4, 16, 32}) {
        TestMatrix values = make_zeros(33, 32);
        for (int row = 0; row < values.row_count; ++row)
            std::fill_n(values[row].begin(), filled_count, (1024.0F + 32 * row - (row == 32 ? 1 : 0)) / -8);
        std::vector<std::byte> bytes(get_stored_size(F16, 33 * 32));
        quantize(F16, values.get_values(), bytes.data());
        expect_matches_reference(make_tensor(F16, {32, 33}, bytes), values.clone());
    }
}

TEST_P(Matmul, SixteenBitTypesPropagateNonFiniteInput) {
    const Matrix matrix = backend.load_matrix(make_random_tensor(F16, {64, 3}, 1));
    TestMatrix x = make_random_matrix(2, 64);
    x.at(0, 40) = std::numeric_limits<float>::quiet_NaN();
    x.at(1, 3) = std::numeric_limits<float>::infinity();
    TestMatrix out = make_zeros(2, 3);
    backend.project(x.get_device_rows(), {{matrix, out.get_device_rows()}});
    for (const float value : out.get_values()) EXPECT_FALSE(std::isfinite(value));
}

TEST_P(Matmul, FloatTypesMatchReferenceAtEveryRowCount) {
    for (const BlockType type : {F32, F16, BF16}) {
        for (int row_count = 1; row_count <= 14; ++row_count) {
            const int column_count = std::array{1, 31, 32, 33, 72}[row_count % 5];
            if (uses_int16_input(type)) {
                expect_matches_reference(make_coarse_tensor(type, column_count, 29 + row_count, 1),
                                         round_coarsely(make_random_matrix(row_count, column_count), 1));
            } else {
                expect_matches_reference(make_random_tensor(type, {column_count, 29 + row_count}, 1),
                                         make_random_matrix(row_count, column_count));
            }
        }
    }
}

TEST_P(Matmul, IsInvariantToBatchSizeAndThreadCount) {
    constexpr int output_count = 72;  // large blocks take a pair of output tiles, then a single one
    const std::unique_ptr<Backend> single_threaded = create_backend(1);
    for (const BlockType type : {Q4_0, Q4_K, Q6_K, Q8_0, IQ4_XS, MXFP4, IQ2_S, IQ3_S, TQ2_0, F16}) {
        const Tensor tensor = type == F16 ? make_random_tensor(type, {256, output_count}, 1)
                                          : make_random_blocks(type, 256, output_count);
        TestMatrix x = make_random_matrix(103, 256);
        TestMatrix batched = make_zeros(x.row_count, output_count);
        backend.project(x.get_device_rows(), {{backend.load_matrix(tensor), batched.get_device_rows()}});
        const Matrix matrix = single_threaded->load_matrix(tensor);
        TestMatrix input(single_threaded->get_memory(), x.row_count, x.column_count);
        input.get_values() = x.get_values();
        TestMatrix chunked(single_threaded->get_memory(), x.row_count, output_count);
        for (int row = 0, count = 1; row < x.row_count; row += count, count = std::min(count + 1, x.row_count - row)) {
            single_threaded->project(input.get_device_rows().slice(row, count),
                                     {{matrix, chunked.get_device_rows().slice(row, count)}});
        }
        EXPECT_EQ(batched.get_values(), chunked.get_values()) << get_block_info(type).name;
    }
}

TEST_P(Matmul, EmbeddingLookupReturnsStoredRows) {
    std::vector<Tensor> tensors{make_random_tensor(F32, {33, 40}, 1), make_coarse_tensor(F16, 33, 40, 1),
                                make_coarse_tensor(BF16, 40, 40, 1)};
    for (const BlockType type : quantized_types) tensors.push_back(make_random_blocks(type, 512, 40));
    const std::vector<int32_t> ids{39, 0, 17, 32};
    for (const Tensor& tensor : tensors) {
        TestMatrix out = make_zeros(4, static_cast<int>(tensor.count_columns()));
        backend.embed_tokens(backend.load_matrix(tensor), ids, out.get_device_rows());
        for (int i = 0; i < 4; ++i) {
            EXPECT_EQ(std::vector(out[i].begin(), out[i].end()), slice_rows(tensor, ids[i], 1).to_floats())
                << get_block_info(tensor.type).name;
        }
    }
}

TEST_P(Matmul, SupportsMixedTypesAndSelectedOutputTiles) {
    const Matrix f16_matrix = backend.load_matrix(make_random_tensor(F16, {64, 70}, 1));
    const Matrix q4_matrix = backend.load_matrix(make_random_tensor(Q4_0, {64, 20}, 1));
    TestMatrix x = make_random_matrix(2, 64);
    TestMatrix full_output = make_zeros(2, 70);
    TestMatrix other = make_zeros(2, 20);
    TestMatrix partial_output = make_zeros(2, 70);
    TestMatrix other_batched = make_zeros(2, 20);
    backend.project(x.get_device_rows(), {{f16_matrix, full_output.get_device_rows()}});
    backend.project(x.get_device_rows(), {{q4_matrix, other.get_device_rows()}});
    const std::vector output_tiles{2, 0};
    backend.project(x.get_device_rows(), {{f16_matrix, partial_output.get_device_rows(), output_tiles},
                                          {q4_matrix, other_batched.get_device_rows()}});
    EXPECT_EQ(other.get_values(), other_batched.get_values());
    for (int i = 0; i < 70; ++i) EXPECT_EQ(partial_output.at(1, i), i / 32 == 1 ? 0 : full_output.at(1, i));
}

double compute_reference_activation(Activation activation, double up, double gate) {
    if (activation == Activation::SwiGlu) return up * gate / (1 + std::exp(-gate));
    if (activation == Activation::Gelu) return up * (1 + std::erf(up / std::sqrt(2.0))) / 2;
    return up * (1 + std::tanh(std::sqrt(2 / M_PI) * (up + 0.044715 * up * up * up))) / 2;
}

/// The gate, up and down tensors of a stack of feed-forward networks, with a double-precision reference.
struct ReferenceFeedForward {
    std::array<Tensor, 3> tensors;
    Activation activation;
    float bias = 0;  ///< added to every output of the up projection

    FeedForward load_weights(Backend& backend) const {
        const std::vector<float> biases(bias == 0 ? 0 : tensors[1].shape[1], bias);
        return {activation, backend.load_matrix(tensors[0]), backend.load_matrix(tensors[1], biases),
                backend.load_matrix(tensors[2])};
    }

    std::vector<double> compute_output(std::span<const float> x, int expert = 0) const {
        const auto multiply = [&](const Tensor& tensor, std::span<const double> input) {
            return compute_reference_matmul(slice_rows(tensor, expert * tensor.shape[1], tensor.shape[1]).to_floats(),
                                            input);
        };
        const std::vector<double> input(x.begin(), x.end());
        const std::vector<double> gate = multiply(tensors[0], input);
        std::vector<double> hidden = multiply(tensors[1], input);
        for (size_t i = 0; i < hidden.size(); ++i)
            hidden[i] = compute_reference_activation(activation, hidden[i] + bias, gate[i]);
        return multiply(tensors[2], hidden);
    }
};

TEST_P(Matmul, FeedForwardMatchesReference) {
    for (const Activation activation : {Activation::SwiGlu, Activation::GeluTanh, Activation::Gelu}) {
        const ReferenceFeedForward reference{
            {make_random_tensor(F32, {37, 45}, 0.3F), make_coarse_tensor(F16, 37, 45, 0.3F),
             make_random_tensor(F32, {45, 37}, 0.1F)},
            activation,
            0.25F};
        TestMatrix x = round_coarsely(make_random_matrix(5, 37), 1);
        for (float& value : x[4]) value *= 128;  // tests the tails of the exponential
        TestMatrix out = x.clone();
        backend.add_feed_forward(x.get_device_rows(), reference.load_weights(backend), out.get_device_rows());
        for (int row = 0; row < 5; ++row) {
            const std::vector<double> expected = reference.compute_output(x[row]);
            for (int i = 0; i < 37; ++i) EXPECT_NEAR(out.at(row, i), x.at(row, i) + expected[i], row == 4 ? 0.1 : 1e-5);
        }
    }
}

TEST_P(Matmul, ExpertsMatchReference) {
    constexpr int hidden_size = 40;
    constexpr int expert_count = 5;
    const ReferenceFeedForward reference{{make_random_tensor(F32, {hidden_size, 33, expert_count}, 0.2F),
                                          make_random_tensor(F32, {hidden_size, 33, expert_count}, 0.2F),
                                          make_random_tensor(F32, {33, hidden_size, expert_count}, 0.2F)},
                                         Activation::SwiGlu};
    const Tensor scores = make_random_tensor(F32, {hidden_size, expert_count}, 0.2F);
    const std::vector<float> bias{0, 0.3F, -9, 0, -0.1F};
    const Router router{backend.load_matrix(scores), backend.upload_constant(bias), 2, true, 1.5F};
    TestMatrix x = make_random_matrix(19, hidden_size);
    TestMatrix out = make_zeros(x.row_count, hidden_size);
    backend.add_experts(x.get_device_rows(), router, reference.load_weights(backend), out.get_device_rows());
    for (int row = 0; row < x.row_count; ++row) {
        std::vector<double> probabilities =
            compute_reference_matmul(scores.to_floats(), std::vector<double>(x[row].begin(), x[row].end()));
        for (double& score : probabilities) score = 1 / (1 + std::exp(-score));
        std::array order{0, 1, 2, 3, 4};
        std::sort(order.begin(), order.end(),
                  [&](int a, int b) { return probabilities[a] + bias[a] > probabilities[b] + bias[b]; });
        const std::vector<double> first = reference.compute_output(x[row], order[0]);
        const std::vector<double> second = reference.compute_output(x[row], order[1]);
        for (int i = 0; i < hidden_size; ++i) {
            EXPECT_NEAR(out.at(row, i),
                        1.5 * (probabilities[order[0]] * first[i] + probabilities[order[1]] * second[i]) /
                            (probabilities[order[0]] + probabilities[order[1]] + 1e-6),
                        1e-5);
        }
    }
}

/// Tests the batches for which a GPU uses cuBLASLt, whose operands have 11 significant bits.
class LargeBatches : public OpsTest {
protected:
    static constexpr int row_count = 70;

    LargeBatches() : OpsTest(/*is_batch_invariant=*/false) {}

    /// Roundings are independent, so each operand adds at most half an ulp to a row's relative error.
    static void expect_close(std::span<const float> actual, std::span<const double> expected, BlockType type,
                             int operand_count) {
        EXPECT_LT(compute_relative_error(actual, expected), operand_count * 0x1p-11) << get_block_info(type).name;
    }
};

TEST_P(LargeBatches, NormalizedMatmulMatchesReference) {
    ASSERT_LT(backend.get_capabilities().max_invariant_rows, row_count);
    const std::vector<float> norm_weight = make_random_matrix(1, 256).get_values();
    const Tensor other = make_random_tensor(BF16, {256, 36}, 1);
    for (const BlockType type : {F16, Q4_0, Q8_0, Q4_K, Q6_K}) {
        const Tensor tensor = make_random_tensor(type, {256, 40}, 1);
        TestMatrix x = make_random_matrix(row_count, 256, 1e5);
        TestMatrix out = make_random_matrix(row_count, 40);
        TestMatrix other_out = make_random_matrix(row_count, 36);
        backend.project({x.get_device_rows(), {backend.upload_constant(norm_weight), 0}},
                        {{backend.load_matrix(tensor), out.get_device_rows()},
                         {backend.load_matrix(other), other_out.get_device_rows()}});
        for (const int row : {0, 33, row_count - 1}) {
            std::vector<double> input(x[row].begin(), x[row].end());
            const double scale = 16 / std::sqrt(std::inner_product(input.begin(), input.end(), input.begin(), 0.0));
            for (int k = 0; k < 256; ++k) input[k] *= scale * norm_weight[k];
            expect_close(out[row], compute_reference_matmul(tensor.to_floats(), input), type, 2);
            expect_close(other_out[row], compute_reference_matmul(other.to_floats(), input), BF16, 1);
        }
    }
}

TEST_P(LargeBatches, CachedF16CopyIsBitIdenticalToDequantization) {
    const Matrix matrix = backend.load_matrix(make_random_tensor(Q4_0, {256, 40}, 1));
    TestMatrix x = make_random_matrix(row_count, 256);
    TestMatrix dequantized = make_zeros(row_count, 40);
    TestMatrix from_copy = make_zeros(row_count, 40);
    backend.project(x.get_device_rows(), {{matrix, dequantized.get_device_rows()}});
    backend.project(x.get_device_rows(), {{backend.load_matrix(make_random_tensor(Q8_0, {256, 40}, 1)),
                                           from_copy.get_device_rows()}});  // overwrites the scratch
    backend.finish_loading();
    backend.project(x.get_device_rows(), {{matrix, from_copy.get_device_rows()}});
    EXPECT_EQ(from_copy.get_values(), dequantized.get_values());
}

TEST_P(LargeBatches, FeedForwardMatchesReference) {
    for (const Activation activation : {Activation::SwiGlu, Activation::GeluTanh, Activation::Gelu}) {
        const ReferenceFeedForward reference{
            {make_random_tensor(F16, {37, 44}, 0.3F), make_random_tensor(F16, {37, 44}, 0.3F),
             make_random_tensor(F16, {44, 36}, 0.1F)},
            activation,
            0.25F};
        TestMatrix x = make_random_matrix(row_count, 37);
        TestMatrix residual = make_random_matrix(row_count, 36, 0.5F);
        TestMatrix out = residual.clone();
        backend.add_feed_forward(x.get_device_rows(), reference.load_weights(backend), out.get_device_rows());
        for (const int row : {0, 33, row_count - 1}) {
            std::vector<double> expected = reference.compute_output(x[row]);
            for (int i = 0; i < 36; ++i) expected[i] += residual.at(row, i);
            expect_close(out[row], expected, F16, 3);
        }
    }
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(LargeBatches);
INSTANTIATE_TEST_SUITE_P(WithBlas, LargeBatches, testing::ValuesIn(append_gpu({})), get_device_name);
INSTANTIATE_TEST_SUITE_P(EachDevice, Matmul, testing::ValuesIn(list_test_devices()), get_device_name);

}  // namespace
}  // namespace runnel
