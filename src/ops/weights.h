#pragma once

// Device weights, created by Backend::load_matrix() and upload_constant(). They live as long as the backend.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/arithmetic.h"
#include "formats/block_types.h"

namespace runnel {

/// One adapter's term in a matmul with x: scale * lora_b * lora_a * x, times the row's scale for that adapter.
struct LoraWeights {
    int adapter_index = 0;
    int rank = 0;
    float scale = 1;
    const uint16_t* lora_a = nullptr;  ///< lora_a and lora_b are F16, in a backend-specific layout
    const uint16_t* lora_b = nullptr;
};

/// Output columns per tile: the unit of a partial matmul and of a CPU task, and a multiple of every panel height.
constexpr int output_tile_size = 32;

/// A weight matrix with `row_count` outputs and `column_count` inputs, or a stack with one matrix per expert.
struct Matrix {
    BlockType type = BlockType::F32;
    int row_count = 0;
    int column_count = 0;
    int stack_size = 1;
    const std::byte* data = nullptr;  ///< in a backend-specific layout
    const float* bias = nullptr;      ///< optional
    std::span<const LoraWeights> loras = {};

    int count_output_tiles() const { return ceil_div(row_count, output_tile_size); }
};

enum class Activation { SwiGlu, GeluTanh, Gelu };

/// down(activation(up x)); for SwiGlu, down(silu(gate x) * up x).
struct FeedForward {
    Activation activation = Activation::SwiGlu;
    std::optional<Matrix> gate;
    Matrix up;
    Matrix down;

    const Matrix& get_widest_matrix() const { return up.column_count > down.column_count ? up : down; }
};

/// Selects the `top_k` experts of a row by sigmoid(gate * x) + bias. Their weights are the sigmoids without the bias.
struct Router {
    Matrix gate;
    std::span<const float> bias;
    int top_k = 0;
    bool normalizes_weights = true;
    float scale = 1;
};

struct RmsNorm {
    std::span<const float> weight;
    float epsilon = 0;
};

struct LayerNorm {
    std::span<const float> weight;
    std::span<const float> bias;
    float epsilon = 0;
};

/// One convolution layer's ring buffer within SequenceSlice::conv_state. Position p is stored in row p % row_count.
struct ConvRing {
    size_t offset = 0;
    int row_count = 0;
    int channel_count = 0;

    /// Returns an offset in floats. `position` may be as low as -row_count; negative positions read the initial zeros.
    constexpr size_t get_row_offset(int position) const {
        return offset + size_t{1} * ((position + row_count) % row_count) * channel_count;
    }
};

/// A causal depthwise convolution and the projection that produces its input and gates.
struct GatedConvolution {
    Matrix input;  ///< produces [B | C | v]
    int kernel_size = 0;
    std::span<const float> weights;  ///< [tap][channel]; the last tap multiplies the current position
    ConvRing ring;
};

/// A centered depthwise kernel over size x size patches, with zero padding outside the image.
struct Conv2dKernel {
    int size = 0;
    std::span<const float> weights;  ///< [y][x][channel]
};

/// Conditions a draft token on the previous token: logits += output * input[previous token].
struct MarkovHead {
    Matrix input;
    Matrix output;
};

}  // namespace runnel
