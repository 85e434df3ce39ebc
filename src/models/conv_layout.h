#pragma once

#include <span>
#include <vector>

#include "ops/backend.h"

namespace runnel {

/// The number of positions that can be rolled back after a forward pass, which limits the draft tokens per step.
constexpr int max_rollback_tokens = 15;

/// Lays out a sequence's convolution state: one ring buffer of recent inputs per layer. A ring has max_rollback_tokens
/// extra rows, so discarding rejected draft tokens only requires continuing from an earlier position.
class ConvLayout {
public:
    ConvRing add_layer(int kernel_size, int channel_count);

    int64_t get_state_bytes() const { return static_cast<int64_t>(state_float_count_ * sizeof(float)); }
    /// Returns the zeroed state of a sequence at position 0.
    Buffer allocate_state(Memory& memory) const { return Buffer::make_zeroed(memory, get_state_bytes()); }

    /// Returns the number of earlier positions that affect a position through the convolution layers. Given the KV
    /// cache, recomputing that many positions restores the exact convolution state from any initial state.
    int get_lookback() const { return lookback_; }

    /// Copies to the host the part of `conv_state` that is needed to continue from `position`.
    std::vector<float> save_checkpoint(Memory& memory, const float* conv_state, int position) const;
    void restore_checkpoint(Memory& memory, std::span<const float> checkpoint, float* conv_state, int position) const;

private:
    struct Layer {
        ConvRing ring;
        int lookback;  ///< kernel_size - 1
    };

    std::vector<Layer> layers_;
    size_t state_float_count_ = 0;
    size_t checkpoint_float_count_ = 0;
    int lookback_ = 0;
};

}  // namespace runnel
