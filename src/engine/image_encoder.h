#pragma once

#include <span>

#include "base/lru_cache.h"
#include "engine/encoder_runner.h"
#include "engine/step.h"
#include "models/vision_tower.h"

namespace runnel {

/// Computes and caches image embeddings in device memory. Encodes one tile at a time, which bounds its memory.
class ImageEncoder {
public:
    /// `tower` may be null if no prompt has images. `budget` covers the backend's memory.
    ImageEncoder(const VisionTower* tower, MemoryBudget& budget)
        : tower_(tower), encoder_cache_(size_t{256} << 20, budget, /*is_reclaimable=*/false) {}

    /// Returns the cached embeddings, and runs one time slice of the tile in progress if it is still requested, or else
    /// of the first uncached one. An error fails only the requests for that tile.
    std::vector<EncoderResult> encode_tiles(std::span<const EncoderRequest> requests);
    void evict(int64_t bytes) { encoder_cache_.evict(bytes); }
    int64_t get_encoded_tile_count() const { return encoded_tile_count_; }

private:
    /// The cache scope, the tile's digest, and the adapter scales if an adapter targets the vision tower.
    using EncoderKey = std::tuple<Sha256, Sha256, std::vector<float>>;

    EncoderKey get_tile_key(const EncoderRequest& input) const;

    const VisionTower* tower_;
    LruCache<EncoderKey, Embeddings> encoder_cache_;
    EncoderRunner runner_;
    std::shared_ptr<const EncoderTask> task_;  ///< null unless a tile is in progress
    EncoderKey tile_key_;
    OwnedRows tile_embeddings_;
    int64_t encoded_tile_count_ = 0;
};

}  // namespace runnel
