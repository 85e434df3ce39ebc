#include "models/conv_layout.h"

namespace runnel {

ConvRing ConvLayout::add_layer(int kernel_size, int channel_count) {
    const ConvRing ring{state_float_count_, kernel_size + max_rollback_tokens, channel_count};
    state_float_count_ += static_cast<size_t>(ring.row_count) * channel_count;
    layers_.push_back({ring, kernel_size - 1});
    checkpoint_float_count_ += static_cast<size_t>(kernel_size - 1) * channel_count;
    lookback_ += kernel_size - 1;
    return ring;
}

/// Gathers the rows on the device first, because each download synchronizes.
std::vector<float> ConvLayout::save_checkpoint(Memory& memory, const float* conv_state, int position) const {
    std::vector<float> checkpoint(checkpoint_float_count_);
    if (checkpoint.empty()) return checkpoint;
    const Buffer gathered(memory, sizeof(float) * checkpoint.size());
    float* next = gathered.data<float>();
    for (const auto& [ring, lookback] : layers_) {
        for (int i = 1; i <= lookback; ++i, next += ring.channel_count)
            memory.copy(next, conv_state + ring.get_row_offset(position - i), ring.channel_count * sizeof(float));
    }
    memory.download(checkpoint.data(), gathered.data(), gathered.size());
    return checkpoint;
}

void ConvLayout::restore_checkpoint(Memory& memory, std::span<const float> checkpoint, float* conv_state,
                                    int position) const {
    const float* next = checkpoint.data();
    for (const auto& [ring, lookback] : layers_) {
        for (int i = 1; i <= lookback; ++i, next += ring.channel_count)
            memory.upload(conv_state + ring.get_row_offset(position - i), next, ring.channel_count * sizeof(float));
    }
}

}  // namespace runnel
