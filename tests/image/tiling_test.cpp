#include "image/tiling.h"

#include <format>

#include <gmock/gmock.h>

#include "base/error.h"
#include "chat/chat_format.h"
#include "formats/checkpoint.h"

namespace runnel {
namespace {

using testing::DoubleEq;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Image make_gray_image(int width, int height) {
    return {width, height, std::vector<uint8_t>(size_t{3} * width * height, 128)};
}

Image make_noise_image(int width, int height) {
    Image image = make_gray_image(width, height);
    uint32_t state = 1;
    for (uint8_t& value : image.rgb) {
        state = state * 1103515245 + 12345;
        value = static_cast<uint8_t>(state >> 16);
    }
    return image;
}

uint32_t hash_fnv1a(const TiledImage& tiled) {
    uint32_t hash = 2166136261;
    for (const auto& tile : tiled.tiles) {
        for (const uint8_t value : tile->image.rgb) hash = (hash ^ value) * 16777619;
    }
    return hash;
}

std::string format_tiled_prompt(const Image& image, const TilingOptions& options) {
    std::string text;
    for (const ImagePromptPart& part : detect_chat_format().render_image(tile_image(image, options))) {
        text += part.tile ? std::format("[{}]", part.tile->token_count) : part.delimiter;
    }
    return text;
}

Checkpoint make_mmproj(int64_t hidden_size, bool has_projector_norm) {
    Checkpoint mmproj;
    mmproj.tensors.push_back({.name = "v.position_embd.weight", .shape = {hidden_size, 256}});
    if (has_projector_norm) mmproj.tensors.push_back({.name = "mm.input_norm.weight", .shape = {4 * hidden_size}});
    return mmproj;
}

// The expected hashes come from transformers with torchvision 0.29.
TEST(Resample, MatchesTorchvisionPixels) {
    const Image small = make_noise_image(620, 410);
    const Image large = make_noise_image(2000, 1500);
    EXPECT_EQ(hash_fnv1a(tile_image(small, {.filter = ResampleFilter::Bilinear})), 0xf5e9c941);
    EXPECT_EQ(hash_fnv1a(tile_image(small, {.filter = ResampleFilter::Bicubic})), 0x2b34eac9);
    EXPECT_EQ(hash_fnv1a(tile_image(large, {.filter = ResampleFilter::Bilinear})), 0x3331f56c);
    EXPECT_EQ(hash_fnv1a(tile_image(large, {.filter = ResampleFilter::Bicubic})), 0xb035d942);
}

TEST(Resample, WidensFilterOnlyWhenDownscaling) {
    EXPECT_THAT(compute_filter_windows(16, 32, ResampleFilter::Bilinear)[1].weights, ElementsAre(0.75, 0.25));
    const auto halved = compute_filter_windows(16, 8, ResampleFilter::Bilinear);
    EXPECT_THAT(halved[0].weights, ElementsAre(DoubleEq(3.0 / 7), DoubleEq(3.0 / 7), DoubleEq(1.0 / 7)));
    EXPECT_THAT(halved[1].weights, ElementsAre(0.125, 0.375, 0.375, 0.125));
    EXPECT_EQ(halved[1].first, 1);
}

TEST(Tiling, EmitsTilesInRowMajorOrderThenThumbnail) {
    EXPECT_EQ(format_tiled_prompt(make_gray_image(1, 1), {}), "<|image_start|>[64]<|image_end|>");
    EXPECT_EQ(format_tiled_prompt(make_gray_image(1280, 720), {}),
              "<|image_start|><|img_row_1_col_1|>[256]<|img_row_1_col_2|>[256]<|img_thumbnail|>[252]<|image_end|>");
    EXPECT_EQ(format_tiled_prompt(make_gray_image(1280, 720), {.use_special_tokens = false}), "[256][256][252]");
}

TEST(Tiling, RespectsTileCountLimit) {
    EXPECT_EQ(format_tiled_prompt(make_gray_image(1024, 768), limit_tile_count({}, 1)),
              "<|image_start|>[234]<|image_end|>");
    EXPECT_EQ(tile_image(make_gray_image(1024, 768), limit_tile_count({}, 4)).tiles.size(), 5);
    EXPECT_EQ(limit_tile_count({}, 50).max_tiles, 10);
}

TEST(Tiling, TreatsOneByOneGridAsUntiled) {
    EXPECT_EQ(format_tiled_prompt(make_gray_image(657, 785), {.min_tiles = 1}), "<|image_start|>[238]<|image_end|>");
}

TEST(Tiling, LimitsNarrowImageToTwiceMaxImageTokens) {
    EXPECT_EQ(tile_image(make_gray_image(10000, 20), {}).tiles.back()->token_count, 357);
    EXPECT_EQ(tile_image(make_gray_image(30000, 1), {}).tiles.back()->token_count, 512);
    EXPECT_EQ(tile_image(make_gray_image(1, 30000), {}).tiles.back()->token_count, 512);
}

TEST(Tiling, LimitsGridToTenColumns) {
    EXPECT_EQ(tile_image(make_gray_image(20000, 64), {.max_tiles = 40, .tile_size = 32}).column_count, 10);
}

TEST(Tiling, DigestDependsOnPixelsAndDimensions) {
    const auto compute_digest = [](const Image& image) { return tile_image(image, {}).tiles.front()->digest; };
    Image changed = make_gray_image(256, 384);
    changed.rgb.back() ^= 1;
    EXPECT_EQ(compute_digest(make_gray_image(256, 384)), compute_digest(make_gray_image(256, 384)));
    EXPECT_NE(compute_digest(make_gray_image(256, 384)), compute_digest(changed));
    EXPECT_NE(compute_digest(make_gray_image(256, 384)), compute_digest(make_gray_image(384, 256)));
}

TEST(TilingOptions, AreInferredFromShapesOfPublishedCheckpoints) {
    const auto infer_options = [](int64_t hidden_size, bool has_projector_norm, int vocabulary_size) {
        const TilingOptions options =
            read_tiling_options(make_mmproj(hidden_size, has_projector_norm), vocabulary_size);
        return std::tuple(options.filter, options.min_tiles, options.use_thumbnail);
    };
    EXPECT_EQ(infer_options(768, true, 65536), std::tuple(ResampleFilter::Bicubic, 2, false));    // LFM2-VL-450M
    EXPECT_EQ(infer_options(1152, true, 65536), std::tuple(ResampleFilter::Bicubic, 2, true));    // LFM2-VL-1.6B, -3B
    EXPECT_EQ(infer_options(768, false, 65536), std::tuple(ResampleFilter::Bilinear, 2, true));   // LFM2.5-VL-450M
    EXPECT_EQ(infer_options(1152, false, 65536), std::tuple(ResampleFilter::Bilinear, 2, true));  // LFM2.5-VL-1.6B
    EXPECT_EQ(infer_options(1152, false, 128000), std::tuple(ResampleFilter::Bicubic, 1, true));  // LFM2.5-VL-3B
}

TEST(TilingOptions, MetadataOverridesInferredValues) {
    Checkpoint mmproj = make_mmproj(768, true);
    mmproj.metadata.set("clip.vision.image_resize_algo", "bilinear");
    mmproj.metadata.set("clip.vision.preproc_max_tiles", 1U);
    mmproj.metadata.set("clip.vision.preproc_tile_size", 384U);
    mmproj.metadata.set("clip.vision.image_min_pixels", 32U * 1024);
    mmproj.metadata.set("clip.vision.image_max_pixels", 48U * 1024);
    mmproj.metadata.set("clip.vision.preproc_max_pixels_tolerance", 1.5F);
    mmproj.metadata.set("clip.vision.preproc_use_thumbnail", true);
    mmproj.metadata.set("clip.vision.preproc_use_special_tokens", false);
    const TilingOptions options = read_tiling_options(mmproj, 65536);
    EXPECT_EQ(options.filter, ResampleFilter::Bilinear);
    EXPECT_EQ(std::tuple(options.min_tiles, options.max_tiles, options.tile_size), std::tuple(1, 1, 384));
    EXPECT_EQ(std::tuple(options.min_image_tokens, options.max_image_tokens, options.tolerance),
              std::tuple(32, 48, 1.5));
    EXPECT_EQ(std::tuple(options.use_thumbnail, options.use_special_tokens), std::tuple(true, false));
}

TEST(TilingOptions, ErrorNamesInvalidOption) {
    const auto expect_rejected = [](const char* key, auto value, const char* message) {
        Checkpoint mmproj;
        mmproj.metadata.set(key, value);
        EXPECT_THAT([&] { read_tiling_options(mmproj, 65536); }, ThrowsMessage<Error>(HasSubstr(message)));
    };
    expect_rejected("clip.vision.image_resize_algo", "lanczos", "got 'lanczos'");
    expect_rejected("clip.vision.patch_size", 0U, "clip.vision.patch_size");
    expect_rejected("clip.vision.projector.scale_factor", 1U << 30, "scale factor");
    expect_rejected("clip.vision.preproc_min_tiles", 11U, "minimum number of image tiles: expected 1 to 10, got 11");
    expect_rejected("clip.vision.preproc_tile_size", 500U, "a multiple of 32, got 500");
    expect_rejected("clip.vision.preproc_max_pixels_tolerance", -1.0F, "tolerance");
}

}  // namespace
}  // namespace runnel
