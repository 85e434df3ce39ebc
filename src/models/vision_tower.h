#pragma once

#include <memory>
#include <vector>

#include "image/image.h"
#include "models/encoder_task.h"
#include "models/vision_weights.h"

namespace runnel {

class VisionTower {
public:
    VisionTower(Backend& backend, VisionWeights weights) : backend_(backend), weights_(std::move(weights)) {}

    bool has_adapters() const { return weights_.has_adapters; }

    /// A step runs at most half a layer on one range of patches. The last one sets `embeddings` to one row per group of
    /// merge_factor x merge_factor patches, in row-major order. See SequenceSlice::adapter_scales for `adapter_scales`.
    EncoderTask encode_tile(std::shared_ptr<const ImageTile> tile, std::vector<float> adapter_scales,
                            OwnedRows& embeddings) const;

private:
    Backend& backend_;
    VisionWeights weights_;
};

}  // namespace runnel
