#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/format.h"
#include "formats/checkpoint.h"
#include "image/tiling.h"

namespace runnel {
namespace {

void check_option(std::string_view name, double value, double min, double max) {
    if (value < min || value > max)
        throw_error("{}: expected {} to {}, got {}", name, format_float(min), format_float(max), format_float(value));
}

void check_patch_options(const TilingOptions& options) {
    check_option("the image patch size", options.patch_size, 1, 32);
    check_option("the projector's scale factor", options.merge_factor, 1, 4);
}

/// Returns the options of the published checkpoint that has the same tensor shapes as `mmproj`.
TilingOptions infer_options(const Checkpoint& mmproj, int text_vocabulary_size) {
    if (mmproj.metadata.find<std::string>("clip.vision.projector_type") == "lfm3vl") {
        return {.filter = ResampleFilter::Bicubic,
                .max_image_tokens = max_native_resolution_tokens,
                .native_resolution = true};
    }
    TilingOptions options;
    if (mmproj.find_tensor("mm.input_norm.weight") || mmproj.find_tensor("mm.layer_norm.weight")) {  // LFM2-VL
        const Tensor* positions = mmproj.find_tensor("v.position_embd.weight");
        options.filter = ResampleFilter::Bicubic;
        options.use_thumbnail = !positions || positions->count_columns() != 768;  // the 450M model uses no thumbnail
    } else if (text_vocabulary_size == 128000) {                                  // LFM2.5-VL-3B
        options.filter = ResampleFilter::Bicubic;
        options.min_tiles = 1;
    }
    return options;
}

}  // namespace

TilingOptions read_tiling_options(const Checkpoint& mmproj, int text_vocabulary_size) {
    const Metadata& metadata = mmproj.metadata;
    const auto find_count = [&](std::string_view key, int min) {
        const auto value = metadata.find<int64_t>(key);
        if (value) check_option(key, static_cast<double>(*value), min, INT32_MAX);
        return std::optional<int>(value);
    };
    const auto read_count = [&](std::string_view key, int& option) { option = find_count(key, 1).value_or(option); };
    TilingOptions options = infer_options(mmproj, text_vocabulary_size);
    if (const auto filter = metadata.find<std::string>("clip.vision.image_resize_algo")) {
        if (*filter != "bilinear" && *filter != "bicubic")
            throw_error("clip.vision.image_resize_algo: expected 'bilinear' or 'bicubic', got '{}'", *filter);
        options.filter = *filter == "bicubic" ? ResampleFilter::Bicubic : ResampleFilter::Bilinear;
    }
    read_count("clip.vision.patch_size", options.patch_size);
    read_count("clip.vision.projector.scale_factor", options.merge_factor);
    read_count("clip.vision.spatial_merge_size", options.merge_factor);
    check_patch_options(options);

    const int token_side = options.patch_size * options.merge_factor;
    const auto read_token_limit = [&](std::string_view key, double& option) {
        const std::optional<int> pixel_count = find_count(key, token_side * token_side);
        if (!pixel_count) return;
        const double count = 1.0 * *pixel_count / (token_side * token_side);
        option = options.native_resolution ? std::min<double>(count, max_native_resolution_tokens) : std::floor(count);
    };
    read_token_limit("clip.vision.image_max_pixels", options.max_image_tokens);
    options.min_image_tokens = std::min(options.min_image_tokens, options.max_image_tokens);
    read_token_limit("clip.vision.image_min_pixels", options.min_image_tokens);
    read_count("clip.vision.preproc_max_tiles", options.max_tiles);
    options.min_tiles = std::min(options.min_tiles, options.max_tiles);
    read_count("clip.vision.preproc_min_tiles", options.min_tiles);
    read_count("clip.vision.preproc_tile_size", options.tile_size);
    options.tolerance = metadata.find<double>("clip.vision.preproc_max_pixels_tolerance").value_or(options.tolerance);
    options.use_thumbnail = metadata.find<bool>("clip.vision.preproc_use_thumbnail").value_or(options.use_thumbnail);
    options.use_special_tokens = metadata.find<bool>("clip.vision.preproc_use_special_tokens").value_or(true);
    check_tiling_options(options);
    return options;
}

void check_tiling_options(const TilingOptions& options) {
    check_patch_options(options);
    const int token_side = options.patch_size * options.merge_factor;
    check_option("the maximum number of image tiles", options.max_tiles, 1, 100);
    check_option("the minimum number of image tiles", options.min_tiles, 1, options.max_tiles);
    check_option("the maximum number of image tokens", options.max_image_tokens, 1,
                 options.native_resolution ? max_native_resolution_tokens : max_tile_tokens);
    check_option("the minimum number of image tokens", options.min_image_tokens, 1, options.max_image_tokens);
    check_option("the image tile size", options.tile_size, token_side, 1024);
    if (options.tile_size % token_side != 0)
        throw_error("the image tile size: expected a multiple of {}, got {}", token_side, options.tile_size);
    if (!std::isfinite(options.tolerance) || options.tolerance <= 0)
        throw_error("the image tiling tolerance: expected a positive number, got {}", format_float(options.tolerance));
}

TilingOptions limit_tile_count(TilingOptions options, int max_tiles) {
    options.max_tiles = std::min(options.max_tiles, max_tiles);
    options.min_tiles = std::min(options.min_tiles, max_tiles);
    return options;
}

}  // namespace runnel
