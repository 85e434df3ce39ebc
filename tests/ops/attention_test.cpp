#include <cmath>
#include <complex>
#include <numeric>

#include "ops/fixture.h"
#include "ops/kv_pages.h"

namespace runnel {
namespace {

struct AttentionCase {
    int token_count;
    int kv_head_count;
    int gqa_ratio;
    int head_size;
    AttentionMask mask = causal_mask;
    BlockType type = BlockType::F16;
    int attended_token_count = 0;  ///< see SequenceSlice::attended_token_count
};

class Attention : public OpsTest {
protected:
    using OpsTest::OpsTest;

    /// Returns values that the KV cache stores exactly: multiples of 1/64, with a maximum of 127/64 in every head.
    TestMatrix make_exact_heads(const AttentionCase& c) {
        TestMatrix heads = make_zeros(c.token_count, c.kv_head_count * c.head_size);
        for (size_t i = 0; i < heads.get_values().size(); ++i) {
            heads.get_values()[i] =
                static_cast<float>(i % c.head_size == 1 ? 127 : static_cast<int>(random() % 255) - 127) / 64;
        }
        return heads;
    }

    /// Stores the keys and values and computes attention, `chunk_size` positions at a time.
    TestMatrix run_attention(const AttentionCase& c, TestMatrix& queries, TestMatrix& keys, TestMatrix& values,
                             int chunk_size) {
        KvLayout layout(c.type, c.type);
        layout.add_layer(1, 8);
        const KvLayer layer = layout.add_layer(c.kv_head_count, c.head_size);
        const KvPages pages(backend.get_memory(), layout, c.token_count);
        TestMatrix out = make_zeros(queries.row_count, queries.column_count);
        for (int position = 0; position < c.token_count; position += chunk_size) {
            const int count = std::min(chunk_size, c.token_count - position);
            const std::array slices{runnel::SequenceSlice{.row_count = count,
                                                          .position = position,
                                                          .page_table = pages.data(),
                                                          .attended_token_count = c.attended_token_count}};
            backend.store_kv({keys.get_device_rows().slice(position, count)},
                             values.get_device_rows().slice(position, count), layer, slices);
            backend.compute_attention({queries.get_device_rows().slice(position, count)}, layer, slices, c.mask,
                                      out.get_device_rows().slice(position, count));
        }
        return out;
    }
};

std::vector<double> compute_reference_attention(std::span<const float> query, TestMatrix& keys, TestMatrix& values,
                                                int column, int end, int first = 0) {
    std::vector<double> out(query.size());
    double total = 0;
    for (int key = first; key < end; ++key) {
        double score = 0;
        for (size_t d = 0; d < query.size(); ++d) score += double{query[d]} * keys.at(key, column + d);
        const double weight = std::exp(score / std::sqrt(query.size()));
        total += weight;
        for (size_t d = 0; d < query.size(); ++d) out[d] += weight * values.at(key, column + d);
    }
    for (double& value : out) value /= total;
    return out;
}

TEST_P(Attention, MatchesReference) {
    for (const AttentionCase& c : {AttentionCase{1, 1, 1, 64},
                                   {33, 2, 3, 64},
                                   {131, 1, 2, 16},
                                   {3, 1, 50, 8},
                                   {31, 1, 1, 128},
                                   {129, 1, 1, 72, no_mask},
                                   {140, 1, 2, 40, causal_mask, BlockType::Q8_0},
                                   {300, 1, 4, 128, {.window_size = 129}},
                                   {70, 2, 1, 16, {.window_size = 1}},
                                   {200, 1, 3, 32, {.window_size = 33}, BlockType::Q8_0}}) {
        TestMatrix queries = make_random_matrix(c.token_count, c.kv_head_count * c.gqa_ratio * c.head_size, 2);
        TestMatrix keys = make_exact_heads(c);
        TestMatrix values = make_exact_heads(c);
        TestMatrix out = run_attention(c, queries, keys, values, c.token_count);
        for (int row = 0; row < c.token_count; ++row) {
            for (int head = 0; head < c.kv_head_count * c.gqa_ratio; ++head) {
                const auto expected = compute_reference_attention(queries[row].subspan(head * c.head_size, c.head_size),
                                                                  keys, values, head / c.gqa_ratio * c.head_size,
                                                                  c.mask.is_causal ? row + 1 : c.token_count,
                                                                  std::max(row + 1 - c.mask.window_size, 0));
                for (int d = 0; d < c.head_size; ++d) {
                    ASSERT_NEAR(out.at(row, head * c.head_size + d), expected[d], 2e-5)
                        << c.token_count << " positions, row " << row;
                }
            }
        }
    }
}

TEST_P(Attention, IgnoresPositionsBeyondAttendedTokenCount) {
    for (const AttentionMask mask : {causal_mask, no_mask}) {
        const AttentionCase c{70, 1, 2, 16, mask, BlockType::F16, 21};
        TestMatrix queries = make_random_matrix(c.token_count, 32, 2);
        TestMatrix keys = make_exact_heads(c);
        TestMatrix values = make_exact_heads(c);
        TestMatrix out = run_attention(c, queries, keys, values, c.token_count);
        for (int row = 0; row < c.token_count; ++row) {
            const int end = mask.is_causal ? std::min(row + 1, c.attended_token_count) : c.attended_token_count;
            const auto expected = compute_reference_attention(queries[row].first(16), keys, values, 0, end);
            for (int d = 0; d < 16; ++d) ASSERT_NEAR(out.at(row, d), expected[d], 2e-5) << "row " << row;
        }
    }
}

TEST_P(Attention, IsInvariantToChunkSize) {
    for (const AttentionCase& c : {AttentionCase{270, 1, 3, 16},
                                   {270, 1, 3, 16, causal_mask, BlockType::Q8_0},
                                   {270, 1, 3, 16, {.window_size = 50}}}) {
        TestMatrix queries = make_random_matrix(c.token_count, 48, 3);
        TestMatrix keys = make_random_matrix(c.token_count, 16);
        TestMatrix values = make_random_matrix(c.token_count, 16);
        TestMatrix unchunked = run_attention(c, queries, keys, values, c.token_count);
        EXPECT_EQ(run_attention(c, queries, keys, values, 1).get_values(), unchunked.get_values());
        EXPECT_EQ(run_attention(c, queries, keys, values, 37).get_values(), unchunked.get_values());
    }
}

/// Small chunks split the keys across threads; a long chunk does not. Some rows' windows cross a split boundary.
TEST_P(Attention, IsInvariantToKeySplitting) {
    for (const AttentionCase& c : {AttentionCase{1100, 1, 2, 8}, {1100, 1, 2, 8, {.window_size = 70}}}) {
        TestMatrix queries = make_random_matrix(c.token_count, 16, 3);
        TestMatrix keys = make_exact_heads(c);
        TestMatrix values = make_exact_heads(c);
        TestMatrix unchunked = run_attention(c, queries, keys, values, c.token_count);
        EXPECT_EQ(run_attention(c, queries, keys, values, 3).get_values(), unchunked.get_values());
        for (const int row : {511, 512, 540, 581, 582, 1099}) {
            const auto expected = compute_reference_attention(queries[row].first(8), keys, values, 0, row + 1,
                                                              std::max(row + 1 - c.mask.window_size, 0));
            for (int d = 0; d < 8; ++d) ASSERT_NEAR(unchunked.at(row, d), expected[d], 2e-5) << "row " << row;
        }
    }
}

/// Pages before the window are never accessed, so the cost does not grow with the context length.
TEST_P(Attention, SlidingWindowSkipsEarlierPages) {
    constexpr int window = 40;
    const AttentionCase c{700, 1, 2, 16, {.window_size = window}};
    TestMatrix queries = make_random_matrix(c.token_count, 32);
    TestMatrix keys = make_random_matrix(c.token_count, 16);
    TestMatrix values = make_random_matrix(c.token_count, 16);
    TestMatrix expected = run_attention(c, queries, keys, values, c.token_count);

    KvLayout layout;
    const KvLayer layer = layout.add_layer(c.kv_head_count, c.head_size);
    const KvPages pages(backend.get_memory(), layout, c.token_count);
    backend.store_kv({keys.get_device_rows()}, values.get_device_rows(), layer,
                     std::array{runnel::SequenceSlice{.row_count = c.token_count, .page_table = pages.data()}});
    std::vector window_pages(pages.data(), pages.data() + 1 + (c.token_count - 1) / tokens_per_page);
    std::fill_n(window_pages.begin(), (c.token_count - window) / tokens_per_page, nullptr);
    const std::array slices{
        runnel::SequenceSlice{.row_count = 1, .position = c.token_count - 1, .page_table = window_pages.data()}};
    TestMatrix out = make_zeros(1, queries.column_count);
    backend.compute_attention({queries.get_device_rows().slice(c.token_count - 1, 1)}, layer, slices, c.mask,
                              out.get_device_rows());
    EXPECT_TRUE(std::ranges::equal(out[0], expected[c.token_count - 1]));
}

/// Above 2,048 positions, each GPU warp processes several pages. The batch has slices of different lengths.
TEST_P(Attention, MatchesReferenceForLongSequencesInOneBatch) {
    const AttentionCase c{2200, 2, 4, 32};
    TestMatrix keys = make_exact_heads(c);
    TestMatrix values = make_exact_heads(c);
    KvLayout layout;
    const KvLayer layer = layout.add_layer(c.kv_head_count, c.head_size);
    const KvPages pages(backend.get_memory(), layout, c.token_count);
    backend.store_kv({keys.get_device_rows()}, values.get_device_rows(), layer,
                     std::array{runnel::SequenceSlice{.row_count = c.token_count, .page_table = pages.data()}});
    const std::array slices{
        runnel::SequenceSlice{.row_count = 1, .position = 2199, .page_table = pages.data()},
        runnel::SequenceSlice{.first_row = 1, .row_count = 6, .position = 125, .page_table = pages.data()}};
    TestMatrix queries = make_random_matrix(7, c.kv_head_count * c.gqa_ratio * c.head_size, 2);
    TestMatrix out = make_zeros(queries.row_count, queries.column_count);
    backend.compute_attention({queries.get_device_rows()}, layer, slices, causal_mask, out.get_device_rows());
    for (int row = 0; row < out.row_count; ++row) {
        for (int head = 0; head < c.kv_head_count * c.gqa_ratio; ++head) {
            const auto expected =
                compute_reference_attention(queries[row].subspan(head * c.head_size, c.head_size), keys, values,
                                            head / c.gqa_ratio * c.head_size, row == 0 ? 2200 : 125 + row);
            for (int d = 0; d < c.head_size; ++d) ASSERT_NEAR(out.at(row, head * c.head_size + d), expected[d], 2e-5);
        }
    }
}

/// Applies RoPE to the pairs (j, j + head_size / 2) of each head. A `direction` of -1 applies the inverse.
void rotate_heads(TestMatrix& heads, int head_size, double direction) {
    const int pair_count = head_size / 2;
    for (int i = 0; i < heads.row_count * heads.column_count / 2; ++i) {
        const int position = 2 * i / heads.column_count;
        float* const low = &heads.get_values()[i / pair_count * head_size + i % pair_count];
        const auto rotated =
            std::complex<double>(low[0], low[pair_count]) *
            std::polar(1.0, direction * position * std::pow(1e4, -1.0 * (i % pair_count) / pair_count));
        low[0] = static_cast<float>(rotated.real());
        low[pair_count] = static_cast<float>(rotated.imag());
    }
}

/// The input keys are inversely rotated, so the cache stores them exactly only if store_kv() applies RoPE correctly.
TEST_P(Attention, AppliesQkNormAndRope) {
    const AttentionCase c{52, 2, 1, 72};
    TestMatrix keys = make_exact_heads(c);
    for (float& key : keys.get_values()) key = std::copysign(std::max(std::abs(key), 0.25F), key);  // coarse F16 range
    TestMatrix values = make_exact_heads(c);
    TestMatrix input_keys = keys.clone();
    rotate_heads(input_keys, c.head_size, -1);
    TestMatrix queries = make_random_matrix(c.token_count, keys.column_count, 5);
    TestMatrix input_queries = queries.clone();
    const std::vector<float> norm_weight = make_random_matrix(1, c.head_size, 0.5F).get_values();
    for (std::span<float> remaining = queries.get_values(); !remaining.empty();
         remaining = remaining.subspan(c.head_size)) {
        const double sum_of_squares =
            std::inner_product(remaining.begin(), remaining.begin() + c.head_size, remaining.begin(), 0.0);
        for (int d = 0; d < c.head_size; ++d)
            remaining[d] *= static_cast<float>(norm_weight[d] / std::sqrt(sum_of_squares / c.head_size + 0.5));
    }
    rotate_heads(queries, c.head_size, 1);

    KvLayout layout;
    const KvLayer layer = layout.add_layer(c.kv_head_count, c.head_size);
    const KvPages pages(backend.get_memory(), layout, c.token_count);
    const std::array slices{runnel::SequenceSlice{.row_count = c.token_count, .page_table = pages.data()}};
    const RmsNorm norm{backend.upload_constant(norm_weight), 0.5F};
    TestMatrix angles = make_zeros(c.token_count, c.head_size);
    TestMatrix out = make_zeros(c.token_count, keys.column_count);
    backend.compute_rope_angles(slices, compute_rope_frequencies(c.head_size / 2, 1e4F), angles.get_device_rows());
    backend.store_kv({input_keys.get_device_rows(), nullptr, angles.get_device_rows()}, values.get_device_rows(), layer,
                     slices);
    backend.compute_attention({input_queries.get_device_rows(), &norm, angles.get_device_rows()}, layer, slices,
                              causal_mask, out.get_device_rows());
    for (int row = 0; row < c.token_count; ++row) {
        for (int column = 0; column < out.column_count; column += c.head_size) {
            const auto expected =
                compute_reference_attention(queries[row].subspan(column, c.head_size), keys, values, column, row + 1);
            for (int d = 0; d < c.head_size; ++d) ASSERT_NEAR(out.at(row, column + d), expected[d], 1e-5);
        }
    }
}

TEST_P(Attention, DoesNotRewriteCachedPositions) {
    KvLayout layout;
    const KvLayer layer = layout.add_layer(1, 2);
    const KvPages pages(backend.get_memory(), layout, 2);
    TestMatrix zeros = make_zeros(2, 2);
    TestMatrix first = make_zeros(2, 2);
    TestMatrix second = make_zeros(2, 2);
    TestMatrix out = make_zeros(2, 2);
    first.get_values() = {1, 2, 3, 4};
    second.get_values() = {100, 100, 5, 6};
    backend.store_kv({zeros.get_device_rows()}, first.get_device_rows(), layer,
                     std::array{runnel::SequenceSlice{.row_count = 2, .page_table = pages.data()}});
    const std::array partly_cached{
        runnel::SequenceSlice{.row_count = 2, .cached_token_count = 1, .page_table = pages.data()}};
    backend.store_kv({zeros.get_device_rows()}, second.get_device_rows(), layer, partly_cached);
    backend.compute_attention({zeros.get_device_rows()}, layer, partly_cached, causal_mask, out.get_device_rows());
    EXPECT_EQ(out.get_values(), (std::vector<float>{1, 2, 3, 4}));
}

/// Tests the batches for which a GPU rounds queries and softmax weights to F16.
class PrefillAttention : public Attention {
protected:
    PrefillAttention() : Attention(/*is_batch_invariant=*/false) {}

    /// The two roundings are independent, so each adds at most half an ulp to a head's relative error. Rounding a query
    /// changes a score by that fraction of `score_deviation`.
    static void expect_close(std::span<const float> actual, std::span<const double> expected, double score_deviation) {
        ASSERT_LT(compute_relative_error(actual, expected), (1 + score_deviation) * 0x1p-11);
    }
};

TEST_P(PrefillAttention, MatchesReference) {
    constexpr float query_deviation = 4;  // makes the running maximum occasionally change by more than 2^8
    constexpr double key_deviation = 1.15;
    for (const AttentionCase& c : {AttentionCase{170, 2, 4, 64},
                                   {170, 1, 3, 32, {.window_size = 33}},
                                   {170, 1, 2, 128, {.window_size = 70}},
                                   {70, 1, 1, 72, no_mask},
                                   {70, 1, 18, 16, causal_mask, BlockType::F16, 21}}) {
        TestMatrix queries =
            make_random_matrix(c.token_count, c.kv_head_count * c.gqa_ratio * c.head_size, query_deviation);
        TestMatrix keys = make_exact_heads(c);
        TestMatrix values = make_exact_heads(c);
        TestMatrix out = run_attention(c, queries, keys, values, 99);
        for (int row = 0; row < c.token_count; ++row) {
            const int end = std::min(c.mask.is_causal ? row + 1 : c.token_count,
                                     c.attended_token_count > 0 ? c.attended_token_count : c.token_count);
            for (int head = 0; head < c.kv_head_count * c.gqa_ratio; ++head) {
                SCOPED_TRACE(testing::Message() << "head size " << c.head_size << ", row " << row << ", head " << head);
                const auto expected = compute_reference_attention(queries[row].subspan(head * c.head_size, c.head_size),
                                                                  keys, values, head / c.gqa_ratio * c.head_size, end,
                                                                  std::max(row + 1 - c.mask.window_size, 0));
                ASSERT_NO_FATAL_FAILURE(expect_close(out[row].subspan(head * c.head_size, c.head_size), expected,
                                                     query_deviation * key_deviation));
            }
        }
    }
}

TEST_P(PrefillAttention, DecodeRowsAreBitIdenticalWhenBatchedWithPrefill) {
    const AttentionCase c{100, 1, 2, 32};
    TestMatrix queries = make_random_matrix(c.token_count, 64);
    TestMatrix keys = make_exact_heads(c);
    TestMatrix values = make_exact_heads(c);
    TestMatrix expected = run_attention(c, queries, keys, values, 10);
    KvLayout layout;
    const KvLayer layer = layout.add_layer(c.kv_head_count, c.head_size);
    const KvPages pages(backend.get_memory(), layout, c.token_count);
    const std::array slices{
        runnel::SequenceSlice{.row_count = 97, .page_table = pages.data()},
        runnel::SequenceSlice{.first_row = 97, .row_count = 3, .position = 97, .page_table = pages.data()}};
    TestMatrix out = make_zeros(c.token_count, queries.column_count);
    backend.store_kv({keys.get_device_rows()}, values.get_device_rows(), layer, slices);
    backend.compute_attention({queries.get_device_rows()}, layer, slices, causal_mask, out.get_device_rows());
    for (const int row : {97, 98, 99}) EXPECT_TRUE(std::ranges::equal(out[row], expected[row])) << "row " << row;
    EXPECT_FALSE(std::ranges::equal(out[96], expected[96])) << "the prefill rows did not use the F16 kernel";
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(PrefillAttention);
INSTANTIATE_TEST_SUITE_P(WithBlas, PrefillAttention, testing::ValuesIn(append_gpu({})), get_device_name);
INSTANTIATE_TEST_SUITE_P(EachDevice, Attention, testing::ValuesIn(list_test_devices()), get_device_name);

}  // namespace
}  // namespace runnel
