#pragma once

#include <vector>

#include "image/image.h"
#include "models/vision_weights.h"

namespace runnel {

/// A range of patches, or of merge groups, in row-major order.
struct PatchRange {
    int first;
    int count;
};

/// Computes the per-patch inputs of a vision tower for one image tile. All data is row-major, in host memory.
struct PatchGrid {
    const VisionWeights& weights;
    const Image& tile;  ///< its sides are multiples of merge_factor patches
    const int column_count = tile.width / weights.patch_size;
    const int row_count = tile.height / weights.patch_size;

    /// Returns normalized pixels in the input layout of the patch embedding.
    std::vector<float> extract_pixels(PatchRange patches) const;
    /// Returns the position embeddings, resized bilinearly from their square table to this grid.
    std::vector<float> interpolate_positions(PatchRange patches) const;
    /// Returns angles in the layout of Backend::compute_rope_angles().
    std::vector<float> compute_rope_angles(PatchRange patches) const;
};

}  // namespace runnel
