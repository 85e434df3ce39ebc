#pragma once

#include <tuple>

#include "base/lru_cache.h"
#include "chat/conversation.h"
#include "image/tiling.h"
#include "service/service_options.h"

namespace runnel {

struct LoadedImage {
    TiledImage tiled;
    int64_t pixel_count = 0;  ///< before resizing
    size_t tile_bytes = 0;
};

/// Decodes and tiles input images. Thread-safe. Results are cached, since a chat resends its images with every turn.
class ImageLoader {
public:
    /// Throws Error if the tiling options are invalid or options.media_directory is not a directory.
    ImageLoader(const TilingOptions& model_tiling, bool has_fast_prefill, ImageOptions options, LogSink log);

    /// Without a `cache_scope`, the cache is neither read nor written.
    LoadedImage load_image(const ImageInput& input, const std::optional<Sha256>& cache_scope);

private:
    /// SHA-256 of the file or decoded pixels; width of an already decoded image, or 0; low_detail; cache scope.
    using ImageKey = std::tuple<Sha256, int, bool, std::optional<Sha256>>;

    void log_downscaling(const Image& image, const ImageTile& tile) const;

    ImageOptions options_;
    TilingOptions model_tiling_;
    TilingOptions tiling_;
    LogSink log_;
    LruCache<ImageKey, LoadedImage> cache_{size_t{64} << 20};
};

}  // namespace runnel
