#include <cmath>

#include "ops/fixture.h"

namespace runnel {
namespace {

using Rowwise = OpsTest;

TEST_P(Rowwise, ReleasedGpuMemoryCountsAsAvailable) {
    if (backend.get_capabilities().uses_host_memory)
        GTEST_SKIP() << "other processes change the host's available memory";
    constexpr int64_t size = int64_t{64} << 20;
    Buffer buffer(backend.get_memory(), size);
    const int64_t original = backend.get_memory().get_available_bytes();
    buffer = {};
    EXPECT_GE(backend.get_memory().get_available_bytes() - original, size);
}

TEST_P(Rowwise, UploadIsUnaffectedByLaterHostWrites) {
    constexpr size_t chunk_bytes = size_t{7} << 20;  // fills a GPU's staging buffer; the last upload exceeds it
    const Buffer device_buffer(backend.get_memory(), 6 * chunk_bytes);
    std::string expected;
    for (const size_t size : {chunk_bytes, chunk_bytes, chunk_bytes, 3 * chunk_bytes}) {
        std::string bytes(size, static_cast<char>('a' + expected.size() / chunk_bytes));
        bytes.back() = '.';
        backend.get_memory().upload(device_buffer.data() + expected.size(), bytes.data(), size);
        expected += bytes;
        std::ranges::fill(bytes, '?');
    }
    std::string downloaded(expected.size(), '\0');
    backend.get_memory().download(downloaded.data(), device_buffer.data(), downloaded.size());
    EXPECT_TRUE(downloaded == expected);
}

TEST_P(Rowwise, NormsMatchReference) {
    constexpr int size = 37;
    TestMatrix x = make_random_matrix(3, size, 5);
    const std::vector<float> weight = make_random_matrix(1, size).get_values();
    const std::vector<float> bias = make_random_matrix(1, size).get_values();
    const LayerNorm norm{backend.upload_constant(weight), backend.upload_constant(bias), 0.01F};
    TestMatrix rms = make_zeros(3, size);
    TestMatrix layer = make_zeros(3, size);
    // Treats `x` as one row of three heads.
    backend.apply_rms_norm({x.get_device_rows().data, 1, 3 * size}, {norm.weight, norm.epsilon},
                           {rms.get_device_rows().data, 1, 3 * size});
    TestMatrix sum = x.clone();
    backend.add_rms_norm(x.get_device_rows(), {norm.weight, norm.epsilon}, sum.get_device_rows());
    backend.apply_layer_norm(x.get_device_rows(), norm, layer.get_device_rows());
    for (int row = 0; row < 3; ++row) {
        double mean = 0;
        double mean_square = 0;
        for (const double value : x[row]) {
            mean += value / size;
            mean_square += value * value / size;
        }
        for (int i = 0; i < size; ++i) {
            EXPECT_NEAR(rms.at(row, i), weight[i] * x.at(row, i) / std::sqrt(mean_square + 0.01), 1e-5);
            EXPECT_NEAR(sum.at(row, i), x.at(row, i) * (1 + weight[i] / std::sqrt(mean_square + 0.01)), 1e-5);
            EXPECT_NEAR(layer.at(row, i),
                        weight[i] * (x.at(row, i) - mean) / std::sqrt(mean_square - mean * mean + 0.01) + bias[i],
                        1e-5);
        }
    }
}

TEST_P(Rowwise, HeadGatesApplyPerHeadSigmoid) {
    constexpr int head_count = 3;
    constexpr int head_size = 21;
    TestMatrix x = make_random_matrix(4, head_count * head_size);
    TestMatrix original = x.clone();
    TestMatrix gates = make_random_matrix(4, head_count, 3);
    gates.at(0, 0) = -200;
    gates.at(0, 1) = 200;
    backend.apply_head_gates(x.get_device_rows(), gates.get_device_rows());
    for (int row = 0; row < x.row_count; ++row) {
        for (int i = 0; i < x.column_count; ++i) {
            ASSERT_NEAR(x.at(row, i), original.at(row, i) / (1 + std::exp(-double{gates.at(row, i / head_size)})),
                        1e-6);
        }
    }
}

TEST_P(Rowwise, RopeAnglesMatchRowPositions) {
    TestMatrix angles = make_zeros(4, 8);
    // These frequencies are powers of two, so even the largest angle is exact in a float.
    backend.compute_rope_angles(std::array{runnel::SequenceSlice{.row_count = 2, .position = 0},
                                           runnel::SequenceSlice{.first_row = 2, .row_count = 2, .position = 127000}},
                                compute_rope_frequencies(4, 256), angles.get_device_rows());
    for (int row = 0; row < 4; ++row) {
        for (int j = 0; j < 4; ++j) {
            const double angle = (row < 2 ? row : 126998 + row) * std::pow(4.0, -j);
            EXPECT_NEAR(angles.at(row, j), std::cos(angle), 1e-6);
            EXPECT_NEAR(angles.at(row, 4 + j), std::sin(angle), 1e-6);
        }
    }
}

TEST_P(Rowwise, CopiesAndMovesRows) {
    TestMatrix x = make_random_matrix(5, 300);
    TestMatrix original = x.clone();
    TestMatrix wide = make_zeros(5, 700);
    backend.copy_rows(x.get_device_rows(), wide.get_device_rows(), 301);
    backend.move_rows(x.get_device_rows(), 2, 3, 1);
    for (int row = 0; row < 5; ++row) {
        for (int i = 0; i < 700; ++i) ASSERT_EQ(wide.at(row, i), i >= 301 && i < 601 ? original.at(row, i - 301) : 0);
        for (int i = 0; i < 300; ++i) ASSERT_EQ(x.at(row, i), original.at(row >= 1 && row < 4 ? row + 1 : row, i));
    }
}

/// A GPU fuses the convolution into its matmul for up to 16 rows, if the channel count is a multiple of the tile size.
TEST_P(Rowwise, ConvolutionMatchesReferenceAcrossChunksAndRollback) {
    constexpr int token_count = 35;
    for (const auto& [kernel_size, channel_count] : {std::array{1, 53}, {3, 53}, {7, 53}, {1, 48}, {3, 48}, {7, 48}}) {
        const std::vector<float> weights = make_random_matrix(kernel_size, channel_count).get_values();
        const GatedConvolution convolution{
            backend.load_matrix(make_random_tensor(BlockType::F32, {4, 3 * channel_count}, 0.5F)),
            kernel_size,
            backend.upload_constant(weights),
            {5, kernel_size + 4, channel_count}};
        TestMatrix conv_state = make_zeros(1, 5 + convolution.ring.row_count * channel_count);
        TestMatrix x = make_random_matrix(token_count, 4);
        TestMatrix rejected = make_random_matrix(4, 4);
        TestMatrix bcv = make_zeros(token_count, 3 * channel_count);
        TestMatrix out = make_zeros(token_count, channel_count);
        TestMatrix ignored = make_zeros(4, channel_count);
        backend.project(x.get_device_rows(), {{convolution.input, bcv.get_device_rows()}});
        int position = 0;
        for (const int row_count : {1, 3, 9, 20, 2}) {
            const auto make_slices = [&](int count) {
                return std::array{runnel::SequenceSlice{
                    .row_count = count, .position = position, .conv_state = conv_state.get_device_rows().data}};
            };
            backend.apply_gated_conv(rejected.get_device_rows(), convolution, make_slices(4),
                                     ignored.get_device_rows());
            backend.apply_gated_conv(x.get_device_rows().slice(position, row_count), convolution,
                                     make_slices(row_count), out.get_device_rows().slice(position, row_count));
            position += row_count;
        }
        for (int t = 0; t < token_count; ++t) {
            for (int c = 0; c < channel_count; ++c) {
                double sum = 0;
                for (int k = std::max(kernel_size - 1 - t, 0); k < kernel_size; ++k) {
                    sum += double{weights[k * channel_count + c]} * bcv.at(t - (kernel_size - 1) + k, c) *
                           bcv.at(t - (kernel_size - 1) + k, 2 * channel_count + c);
                }
                ASSERT_NEAR(out.at(t, c), bcv.at(t, channel_count + c) * sum, 2e-5)
                    << kernel_size << " taps, position " << t;
            }
        }
    }
}

TEST_P(Rowwise, Conv2dMatchesReferenceInSlices) {
    constexpr int grid_height = 3;
    constexpr int grid_width = 5;
    constexpr int channel_count = 37;
    const std::vector<float> weights = make_random_matrix(3 * 3, channel_count).get_values();
    const Conv2dKernel kernel{3, backend.upload_constant(weights)};
    TestMatrix bcv = make_random_matrix(grid_height * grid_width, 3 * channel_count);
    TestMatrix out = make_zeros(grid_height * grid_width, channel_count);
    backend.apply_gated_conv2d(bcv.get_device_rows(), grid_width, kernel, 0, out.get_device_rows().slice(0, 7));
    backend.apply_gated_conv2d(bcv.get_device_rows(), grid_width, kernel, 7, out.get_device_rows().slice(7, 8));
    for (int patch = 0; patch < out.row_count; ++patch) {
        for (int c = 0; c < channel_count; ++c) {
            double sum = 0;
            for (int tap = 0; tap < 9; ++tap) {
                const int y = patch / grid_width + tap / 3 - 1;
                const int x = patch % grid_width + tap % 3 - 1;
                if (y < 0 || y >= grid_height || x < 0 || x >= grid_width) continue;
                sum += double{weights[tap * channel_count + c]} * bcv.at(y * grid_width + x, c) *
                       bcv.at(y * grid_width + x, 2 * channel_count + c);
            }
            ASSERT_NEAR(out.at(patch, c), bcv.at(patch, channel_count + c) * sum, 2e-5) << "patch " << patch;
        }
    }
}

TEST_P(Rowwise, DraftIsArgmaxAfterMarkovBias) {
    constexpr int column_count = 75;
    const Tensor input = make_random_tensor(BlockType::F32, {8, 2 * column_count}, 1);
    const Tensor output = make_random_tensor(BlockType::F32, {8, column_count}, 1);
    const MarkovHead markov_head{backend.load_matrix(input), backend.load_matrix(output)};
    std::vector<TokenId> tokens(column_count);
    for (int i = 0; i < column_count; ++i) tokens[i] = 2 * i + 1;
    TestMatrix logits = make_random_matrix(7, column_count);
    for (float& logit : logits[5]) logit -= 100;
    TestMatrix original = logits.clone();
    const std::array chains{DraftChain{0, 3, 9}, DraftChain{4, 3, 140}};
    std::vector<TokenId> drafts;
    backend.select_drafts(logits.get_device_rows(), chains,
                          {std::array{2, 0}, 2, &markov_head, backend.upload_constant(tokens)}, drafts);

    std::vector<TokenId> expected;
    for (auto [first_row, row_count, previous_token] : chains) {
        for (; row_count > 0; --row_count, ++first_row) {
            const std::vector<float> x = slice_rows(input, previous_token, 1).to_floats();
            std::vector<double> sums =
                compute_reference_matmul(output.to_floats(), std::vector<double>(x.begin(), x.end()));
            for (int i = 0; i < column_count; ++i)
                sums[i] += i / output_tile_size == 1 ? -1e9 : original.at(first_row, i);
            previous_token = expected.emplace_back(tokens[std::max_element(sums.begin(), sums.end()) - sums.begin()]);
        }
    }
    EXPECT_EQ(drafts, expected);
}

INSTANTIATE_TEST_SUITE_P(BestSet, Rowwise, testing::ValuesIn(append_gpu({cpu::list_supported_kernels().front()})),
                         get_device_name);

}  // namespace
}  // namespace runnel
