#pragma once

#include "models/layer.h"

namespace runnel {

/// Temporary KV cache pages or convolution state for sequences that pass through a layer in a single call.
class LayerCaches {
public:
    explicit LayerCaches(Memory& memory) : memory_(memory) {}

    /// Returns `slices`, each with its own zeroed cache for `layer`. The caches are valid until the next call.
    std::vector<SequenceSlice> attach_caches(std::vector<SequenceSlice> slices, const Layer& layer);

private:
    std::byte* reserve_zeroed(size_t bytes);

    Memory& memory_;
    Scratch<std::byte> storage_{memory_};
    std::vector<std::byte*> page_table_;
};

}  // namespace runnel
