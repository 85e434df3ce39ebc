#include "models/layer_runner.h"

#include <cmath>

#include <gtest/gtest.h>

#include "ops/cpu/cpu_backend.h"
#include "ops/kv_pages.h"

namespace runnel {
namespace {

Matrix make_scaled_identity(Backend& backend, float scale) {
    const auto read_rows = [scale](int64_t first, int64_t count, std::byte* out) {
        auto* const values = reinterpret_cast<float*>(out);
        for (int64_t i = 0; i < 2 * count; ++i) values[i] = i % 2 == first + i / 2 ? scale : 0;
    };
    return backend.load_matrix({"identity", BlockType::F32, {2, 2}, read_rows});
}

/// Returns an attention layer with one head of size 2, identity matrices and a feed-forward output of zero.
Layer make_identity_layer(Backend& backend, KvLayout& layout, float frequency, AttentionMask mask) {
    const Matrix identity = make_scaled_identity(backend, 1);
    const RmsNorm norm{backend.upload_constant(std::vector<float>{1, 1}), 0};
    return {
        .mixer_norm = norm,
        .mixer =
            Attention{identity, identity, identity, identity, {}, {}, {}, {frequency}, mask, layout.add_layer(1, 2)},
        .feed_forward_norm = norm,
        .feed_forward = {Activation::SwiGlu, identity, identity, make_scaled_identity(backend, 0)}};
}

TEST(LayerRunner, UsesPerLayerRopeFrequenciesAndMask) {
    CpuBackend backend(1, cpu::select_kernels());
    KvLayout layout;
    const std::array layers{make_identity_layer(backend, layout, 1, causal_mask),
                            make_identity_layer(backend, layout, 0.25F, no_mask),
                            make_identity_layer(backend, layout, 1, no_mask)};
    const KvPages pages(backend.get_memory(), layout, 2);
    LayerRunner runner(backend);
    runner.set_slices(std::array{runnel::SequenceSlice{.row_count = 2, .page_table = pages.data()}});
    for (const Layer& layer : layers) {
        std::array<float, 4> hidden{1, 1, 1, -1};
        runner.run_layer(layer, {hidden.data(), 2, 2});
        // A row's dot product with itself is 2. With the other row, after RoPE, it is 2 sin(frequency).
        const Attention& attention = *layer.get_attention();
        const double self_weight =
            1 / (1 + std::exp((2 * std::sin(attention.rope_frequencies[0]) - 2) / std::sqrt(2.0)));
        EXPECT_NEAR(hidden[1], attention.mask.is_causal ? 2 : 2 * self_weight, 2e-3);  // keys are F16
        EXPECT_NEAR(hidden[3], -2 * self_weight, 2e-3);
    }
}

}  // namespace
}  // namespace runnel
