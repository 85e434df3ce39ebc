#pragma once

#include <memory>
#include <vector>

#include "image/image.h"
#include "image/resample.h"

namespace runnel {

struct Checkpoint;

/// Options for splitting an image into tiles. The defaults are those of LFM2.5-VL-450M and -1.6B.
struct TilingOptions {
    ResampleFilter filter = ResampleFilter::Bilinear;
    int min_tiles = 2;
    int max_tiles = 10;             ///< 1 disables tiling
    int tile_size = 512;            ///< side length in pixels
    double min_image_tokens = 64;   ///< per untiled image or thumbnail; may be fractional
    double max_image_tokens = 256;  ///< per untiled image or thumbnail; may be fractional
    double tolerance = 2.0;         ///< tiling starts above tolerance * max_image_tokens, by area
    bool use_thumbnail = true;
    bool use_special_tokens = true;  ///< emit special tokens around and between the tiles
    int patch_size = 16;             ///< side length in pixels
    int merge_factor = 2;            ///< a token covers merge_factor x merge_factor patches
    bool native_resolution = false;  ///< never split an image; resize it as LFM3-VL does
};

constexpr int max_tile_tokens = 4096;
constexpr int max_native_resolution_tokens = 16384;

/// Reads the options from the metadata of `mmproj`. Older files have no such keys, so the defaults are inferred from
/// the tensor shapes and `text_vocabulary_size`, the row count of the text model's embedding table.
TilingOptions read_tiling_options(const Checkpoint& mmproj, int text_vocabulary_size);

/// Throws Error, naming the option, if `options` is invalid for tile_image. Call it after applying command-line flags.
void check_tiling_options(const TilingOptions& options);

/// Returns `options` limited to `max_tiles` tiles; 1 disables tiling. Use this to reduce the token count: a lower
/// max_image_tokens also lowers the size at which tiling starts, and so can produce more tokens.
TilingOptions limit_tile_count(TilingOptions options, int max_tiles);

struct TiledImage {
    int column_count = 1;  ///< a 1 x 1 grid means that the image is untiled
    int row_count = 1;
    bool use_special_tokens = true;                       ///< copied from TilingOptions
    std::vector<std::shared_ptr<const ImageTile>> tiles;  ///< the grid in row-major order, then the thumbnail, if any
};

int count_untiled_tokens(const Image& image, const TilingOptions& options);

/// Throws Error if `options` is invalid or, with native_resolution, if the aspect ratio exceeds 200.
TiledImage tile_image(const Image& image, const TilingOptions& options);

}  // namespace runnel
