#include <array>
#include <cmath>
#include <deque>
#include <format>

#include "base/error.h"
#include "ops/gpu.h"
#include "ops/kv_pages.h"

namespace runnel {
namespace {

/// Limit on the relative L2 error. Quantizing activations to 8 bits causes about 0.01; a faulty kernel about 1.
constexpr double max_relative_error = 0.04;

/// Runs the operations on pseudorandom inputs that are identical on every backend.
class SelfTest {
public:
    struct Result {
        std::string operation;
        std::vector<float> values;
    };

    explicit SelfTest(Backend& backend) : backend_(backend) {
        for (const BlockType type : {F32, F16, BF16, Q4_0, Q8_0, Q4_K, Q6_K}) test_matmul(type);
        for (const int row_count : {1, 9, prefill_row_count}) test_layers(row_count);
        test_attention(64);
        test_attention(72);
        test_drafts();
        test_sampling();
    }

    std::vector<Result> results;

private:
    using enum BlockType;
    static constexpr int input_size = 256;
    static constexpr int hidden_size = 32;
    static constexpr int prefill_row_count = 65;  // large enough to use cuBLASLt

    std::vector<float> make_random_values(size_t count, float max_magnitude = 1) {
        std::vector<float> values(count);
        for (float& value : values) {
            random_state_ = random_state_ * 6364136223846793005U + 1442695040888963407U;
            value = max_magnitude * (static_cast<float>(random_state_ >> 40) * 0x1p-23F - 1);
        }
        return values;
    }

    Rows make_random_rows(int row_count, int column_count) {
        const Rows x = buffers_.emplace_back(backend_.get_memory()).resize(row_count, column_count);
        backend_.get_memory().upload(x.data, make_random_values(x.size()).data(), x.size_bytes());
        return x;
    }

    Matrix make_random_matrix(BlockType type, int input_count, int output_count, int stack_size = 1) {
        const std::vector<float> values =
            make_random_values(size_t{1} * input_count * output_count * stack_size, 4 / std::sqrt(1.0F * input_count));
        const Tensor floats =
            make_memory_tensor("", F32, {input_count, output_count, stack_size}, std::as_bytes(std::span(values)));
        return backend_.load_matrix(convert_type(floats, type));
    }

    void record_result(std::string operation, Rows out) {
        const Rows values = backend_.download_rows(out);
        results.push_back({std::move(operation), {values.data, values.data + values.size()}});
    }

    void test_matmul(BlockType type) {
        const Matrix weights = make_random_matrix(type, input_size, hidden_size);
        const RmsNorm norm{backend_.upload_constant(make_random_values(input_size)), 1e-5F};
        for (const int row_count : {1, 9, prefill_row_count}) {
            const Rows out = make_random_rows(row_count, hidden_size);
            backend_.project({make_random_rows(row_count, input_size), norm}, {{weights, out}});
            record_result(std::format("a {} matmul of {} rows", get_block_info(type).name, row_count), out);
        }
    }

    /// A single row runs three times, because repeated launches are captured as a CUDA graph.
    void test_layers(int row_count) {
        const auto make_network = [&](int stack_size) {
            const auto make_matrix = [&] { return make_random_matrix(F16, hidden_size, hidden_size, stack_size); };
            return FeedForward{Activation::SwiGlu, make_matrix(), make_matrix(), make_matrix()};
        };
        const FeedForward dense = make_network(1);
        const FeedForward experts = make_network(3);
        const Router router{make_random_matrix(F32, hidden_size, 3),
                            backend_.upload_constant(std::vector{2.0F, -2.0F, 0.0F}), 2};
        const Matrix conv_input = make_random_matrix(F16, hidden_size, 3 * hidden_size);
        const auto conv_weights = backend_.upload_constant(make_random_values(size_t{3} * hidden_size));
        const GatedConvolution convolution{conv_input, 3, conv_weights, {0, 4, hidden_size}};
        const LayerNorm norm{backend_.upload_constant(make_random_values(hidden_size)),
                             backend_.upload_constant(make_random_values(hidden_size)), 1e-5F};
        float* const conv_state = make_random_rows(4, hidden_size).data;
        const Rows x = make_random_rows(row_count, hidden_size);
        const Rows normalized = make_random_rows(row_count, hidden_size);
        const Rows out = make_random_rows(row_count, hidden_size);
        for (int step = 0; step < (row_count == 1 ? 3 : 1); ++step) {
            backend_.apply_layer_norm(x, norm, normalized);
            const SequenceSlice slice{.row_count = row_count, .position = step, .conv_state = conv_state};
            backend_.apply_gated_conv(normalized, convolution, std::array{slice}, out);
            backend_.add_feed_forward(normalized, dense, out);
            backend_.add_experts(normalized, router, experts, out);
            record_result(std::format("a convolution and feed-forward layers of {} rows", row_count), out);
        }
    }

    void test_attention(int head_size) {
        constexpr int token_count = 130;  // large enough to split the keys across tasks
        constexpr int query_count = 2;
        KvLayout layout;
        const KvLayer layer = layout.add_layer(1, head_size);
        const KvPages pages(backend_.get_memory(), layout, token_count);
        const RmsNorm norm{backend_.upload_constant(make_random_values(head_size, 3)), 1e-5F};
        const Rows angles = make_random_rows(token_count, head_size);
        const std::array prefill_slices{SequenceSlice{.row_count = token_count, .page_table = pages.data()}};
        backend_.compute_rope_angles(prefill_slices, compute_rope_frequencies(head_size / 2, 1e4F), angles);
        const Rows keys = make_random_rows(token_count, head_size);
        backend_.store_kv({keys, &norm, angles}, make_random_rows(token_count, head_size), layer, prefill_slices);
        const Rows out = make_random_rows(query_count, 2 * head_size);
        const SequenceSlice slice{
            .row_count = query_count, .position = token_count - query_count, .page_table = pages.data()};
        const AttentionHeads queries{make_random_rows(query_count, out.column_count), &norm,
                                     angles.slice(slice.position, query_count)};
        backend_.compute_attention(queries, layer, std::array{slice}, causal_mask, out);
        record_result(std::format("attention with head size {}", head_size), out);
    }

    void test_drafts() {
        const MarkovHead markov{make_random_matrix(F32, hidden_size, 2 * hidden_size),
                                make_random_matrix(F32, hidden_size, 2 * hidden_size)};
        std::vector<TokenId> tokens;
        backend_.select_drafts(make_random_rows(2, 2 * hidden_size), std::array{DraftChain{0, 2, 5}},
                               {std::array{0, 1}, 2, &markov}, tokens);
        results.push_back({"draft token selection", {tokens.begin(), tokens.end()}});
    }

    void test_sampling() {
        constexpr int vocab_size = 2000;
        const std::array<SamplingOptions, 2> options{{{.top_k = 20, .repeat_penalty = 1.5F}, {.top_p = 0.5F}}};
        const std::array context{3, 7};
        const std::array chains{SamplingChain{{&options[0], context}, 0}, SamplingChain{{&options[1], context}, 1}};
        std::array<SampledTokens, 2> sampled;
        const std::unique_ptr<BatchSampler> sampler = backend_.create_sampler({.size = vocab_size});
        sampler->submit(make_random_rows(2, vocab_size), chains, sampled);
        sampler->collect();
        for (const auto& [tokens, failure] : sampled)
            results.push_back({"sampling", {failure ? NAN : static_cast<float>(tokens.front().token)}});
    }

    Backend& backend_;
    uint64_t random_state_ = 0;
    std::deque<RowBuffer> buffers_;
};

}  // namespace

void run_self_test(Backend& backend, Backend& reference) {
    const std::vector<SelfTest::Result> actual = SelfTest(backend).results;
    const std::vector<SelfTest::Result> expected = SelfTest(reference).results;
    for (size_t i = 0; i < actual.size(); ++i) {
        double squared_error = 0;
        double squared_norm = 0;
        for (size_t k = 0; k < actual[i].values.size(); ++k) {
            squared_error += std::pow(actual[i].values[k] - expected[i].values[k], 2);
            squared_norm += std::pow(expected[i].values[k], 2);
        }
        if (!(std::sqrt(squared_error) <= max_relative_error * std::sqrt(squared_norm)))
            throw_error("{} and {} disagree on {}", backend.get_name(), reference.get_name(), actual[i].operation);
    }
}

}  // namespace runnel
