#include "service/image_loader.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/request_memory.h"
#include "image/decode.h"
#include "service/image_url.h"

namespace runnel {
namespace {

// A model without tiling can take minutes for one photo at its own token limit; see docs/performance.md.
constexpr double max_untiled_tokens_cpu = 1024;
constexpr double max_untiled_tokens_gpu = 4096;
constexpr double max_low_detail_tokens = 256;

TilingOptions cap_untiled_tokens(TilingOptions tiling, double max_tokens) {
    if (!tiling.native_resolution) return tiling;
    tiling.max_image_tokens = std::min(tiling.max_image_tokens, max_tokens);
    tiling.min_image_tokens = std::min(tiling.min_image_tokens, max_tokens);
    return tiling;
}

TilingOptions apply_tiling_overrides(TilingOptions tiling, const ImageOptions& options) {
    tiling.min_tiles = options.min_tiles.value_or(tiling.min_tiles);
    tiling.max_tiles = options.max_tiles.value_or(tiling.max_tiles);
    if (options.max_tiles) tiling = limit_tile_count(tiling, *options.max_tiles);
    const std::optional<double> min_tokens = options.min_tokens;
    const std::optional<double> max_tokens = options.max_tokens;
    tiling.max_image_tokens = max_tokens.value_or(std::max(tiling.max_image_tokens, min_tokens.value_or(0)));
    tiling.min_image_tokens = min_tokens.value_or(std::min(tiling.min_image_tokens, tiling.max_image_tokens));
    tiling.use_thumbnail = options.thumbnail.value_or(tiling.use_thumbnail);
    if (options.bicubic) tiling.filter = *options.bicubic ? ResampleFilter::Bicubic : ResampleFilter::Bilinear;
    check_tiling_options(tiling);
    return tiling;
}

}  // namespace

ImageLoader::ImageLoader(const TilingOptions& model_tiling, bool has_fast_prefill, ImageOptions options, LogSink log)
    : options_(std::move(options)),
      model_tiling_(model_tiling),
      tiling_(apply_tiling_overrides(
          cap_untiled_tokens(model_tiling, has_fast_prefill ? max_untiled_tokens_gpu : max_untiled_tokens_cpu),
          options_)),
      log_(std::move(log)) {
    std::error_code ignored_error;
    if (!options_.media_directory.empty() && !std::filesystem::is_directory(options_.media_directory, ignored_error)) {
        throw_error("--media-path {} is not a directory", options_.media_directory.string());
    }
}

void ImageLoader::log_downscaling(const Image& image, const ImageTile& tile) const {
    const int model_tokens = count_untiled_tokens(image, model_tiling_);
    if (model_tokens <= tiling_.max_image_tokens) return;
    log_(
        std::format("note: an image of {}x{} is downscaled to {}x{}, {} tokens; --image-max-tokens {} would keep the "
                    "highest resolution that the model supports",
                    image.width, image.height, tile.image.width, tile.image.height, tile.token_count, model_tokens));
}

LoadedImage ImageLoader::load_image(const ImageInput& input, const std::optional<Sha256>& cache_scope) {
    const MemoryScope memory_scope;
    const Image* const raw = input.decoded.get();
    const std::string file = raw ? "" : read_image_url(input.url, options_);
    const Sha256 digest = raw ? Hasher().add(raw->rgb).finish() : Hasher().add(file).finish();
    const ImageKey key{digest, raw ? raw->width : 0, input.low_detail, cache_scope};
    if (std::optional<LoadedImage> cached = cache_.find(key)) return *std::move(cached);

    const auto image = raw ? input.decoded : std::make_shared<const Image>(decode_image(file));
    const TilingOptions low_detail_tiling = cap_untiled_tokens(limit_tile_count(tiling_, 1), max_low_detail_tokens);
    LoadedImage loaded{tile_image(*image, input.low_detail ? low_detail_tiling : tiling_),
                       int64_t{image->width} * image->height};
    if (tiling_.native_resolution && !input.low_detail) log_downscaling(*image, *loaded.tiled.tiles.front());
    for (const auto& tile : loaded.tiled.tiles) loaded.tile_bytes += tile->image.rgb.size();
    if (cache_scope) cache_.insert(key, loaded, loaded.tile_bytes);
    return loaded;
}

}  // namespace runnel
