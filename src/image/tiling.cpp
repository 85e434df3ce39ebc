#include "image/tiling.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace runnel {
namespace {

/// The vocabularies have special tokens for this many tile rows and columns.
constexpr int max_grid_side = 10;
constexpr int max_native_aspect_ratio = 200;

struct Extent {
    int width;
    int height;

    int get_area() const { return width * height; }
};

int get_token_side(const TilingOptions& options) {
    return options.patch_size * options.merge_factor;
}

double tokens_to_pixels(double token_count, const TilingOptions& options) {
    return token_count * get_token_side(options) * get_token_side(options);
}

/// Rounds ties to the even multiple, as Python's round() does.
double round_to_multiple(int value, int step) {
    return std::nearbyint(static_cast<double>(value) / step) * step;
}

/// Returns the size of an untiled image or a thumbnail. The order of operations matches smart_resize in transformers,
/// because some intermediate results are exactly integers.
Extent compute_smart_resize(const Image& image, const TilingOptions& options) {
    const double side = get_token_side(options);
    const double min_pixels = tokens_to_pixels(options.min_image_tokens, options);
    const double max_pixels = tokens_to_pixels(options.max_image_tokens, options);
    const double pixel_count = static_cast<double>(image.width) * image.height;
    const double min_side = options.native_resolution ? 0 : side;
    double width = std::max(min_side, round_to_multiple(image.width, get_token_side(options)));
    double height = std::max(min_side, round_to_multiple(image.height, get_token_side(options)));
    if (width * height > max_pixels) {
        const double downscale = std::sqrt(pixel_count / max_pixels);
        width = std::max(side, std::floor(image.width / downscale / side) * side);
        height = std::max(side, std::floor(image.height / downscale / side) * side);
    } else if (width * height < min_pixels) {
        const double upscale = std::sqrt(min_pixels / pixel_count);
        width = std::ceil(image.width * upscale / side) * side;
        height = std::ceil(image.height * upscale / side) * side;
    }
    // The short side of a narrow image cannot shrink below one token, so transformers lets the long side exceed
    // max_image_tokens without bound. This code matches transformers up to 2 * max_image_tokens.
    const double max_side = std::floor(2 * options.max_image_tokens) * side;
    return {static_cast<int>(std::min(width, max_side)), static_cast<int>(std::min(height, max_side))};
}

bool should_tile(const Image& image, const TilingOptions& options) {
    if (options.native_resolution) return false;
    const auto round_side = [&](int size) {
        return std::max<double>(options.patch_size, round_to_multiple(size, get_token_side(options)));
    };
    return round_side(image.width) * round_side(image.height) >
           tokens_to_pixels(options.max_image_tokens, options) * options.tolerance;
}

/// Returns the grid with the closest aspect ratio. Ties go to the largest grid that the image fills more than half.
Extent find_closest_grid(const Image& image, const TilingOptions& options) {
    const double aspect_ratio = static_cast<double>(image.width) / image.height;
    const double area_ratio = static_cast<double>(image.width) * image.height / options.tile_size / options.tile_size;
    Extent best{1, 1};
    double best_distance = std::numeric_limits<double>::infinity();
    for (int tile_count = options.min_tiles; tile_count <= options.max_tiles; ++tile_count) {
        for (int column_count = 1; column_count <= max_grid_side; ++column_count) {
            const Extent grid{column_count, tile_count / column_count};
            if (grid.get_area() != tile_count || grid.height > max_grid_side) continue;
            const double distance = std::abs(aspect_ratio - static_cast<double>(grid.width) / grid.height);
            if (distance < best_distance || (distance == best_distance && area_ratio > 0.5 * tile_count)) {
                best = grid;
                best_distance = distance;
            }
        }
    }
    return best;
}

Image crop_square(const Image& image, int left, int top, int side) {
    Image square{side, side, {}};
    square.rgb.reserve(size_t{3} * side * side);
    for (int y = top; y < top + side; ++y) {
        const uint8_t* row = &image.rgb[3 * (static_cast<size_t>(y) * image.width + left)];
        square.rgb.insert(square.rgb.end(), row, row + 3 * side);
    }
    return square;
}

std::shared_ptr<const ImageTile> make_tile(Image image, const TilingOptions& options) {
    const int token_count = (image.width / get_token_side(options)) * (image.height / get_token_side(options));
    const Sha256 digest = Hasher().add(image.width, image.height, image.rgb).finish();
    return std::make_shared<const ImageTile>(ImageTile{std::move(image), token_count, digest});
}

}  // namespace

int count_untiled_tokens(const Image& image, const TilingOptions& options) {
    return compute_smart_resize(image, options).get_area() / get_token_side(options) / get_token_side(options);
}

TiledImage tile_image(const Image& image, const TilingOptions& options) {
    check_tiling_options(options);
    if (options.native_resolution &&
        std::max(image.width, image.height) > max_native_aspect_ratio * std::min(image.width, image.height)) {
        throw_error("the image is too narrow: expected one side at most {} times the other, got {}x{}",
                    max_native_aspect_ratio, image.width, image.height);
    }
    // A 1 x 1 grid counts as untiled. This matches transformers, except where transformers fails on such an image.
    const Extent grid = should_tile(image, options) ? find_closest_grid(image, options) : Extent{1, 1};
    TiledImage tiled{grid.width, grid.height, options.use_special_tokens, {}};
    if (grid.get_area() > 1) {
        const int side = options.tile_size;
        const Image resized = resize_image(image, grid.width * side, grid.height * side, options.filter);
        for (int tile = 0; tile < grid.get_area(); ++tile) {
            Image square = crop_square(resized, tile % grid.width * side, tile / grid.width * side, side);
            tiled.tiles.push_back(make_tile(std::move(square), options));
        }
    }
    if (grid.get_area() == 1 || options.use_thumbnail) {
        const Extent size = compute_smart_resize(image, options);
        tiled.tiles.push_back(make_tile(resize_image(image, size.width, size.height, options.filter), options));
    }
    return tiled;
}

}  // namespace runnel
