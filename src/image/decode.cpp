#include "image/decode.h"

#include <algorithm>

#include "base/error.h"
#include "base/request_memory.h"
#include "image/codecs.h"

namespace runnel {
namespace {

using namespace std::string_view_literals;

bool has_signature(std::string_view bytes, size_t offset, std::string_view signature) {
    return bytes.size() >= offset && bytes.substr(offset).starts_with(signature);
}

/// Returns the name of the format of `bytes`, for the error message.
std::string_view describe_unsupported_format(std::string_view bytes) {
    struct Signature {
        size_t offset;
        std::string_view bytes;
        std::string_view name;
    };
    constexpr Signature signatures[] = {
        {4, "ftypavi", "AVIF"},
        {4, "ftyphe", "HEIC"},
        {4, "ftypmif1", "HEIF (HEIC)"},
        {4, "ftypmsf1", "HEIF (HEIC)"},
        {4, "ftyp", "an MP4 or QuickTime video"},
        {0, "II*\0"sv, "TIFF"},
        {0, "MM\0*"sv, "TIFF"},
        {0, "\xFF\x0A", "JPEG XL"},
        {4, "JXL ", "JPEG XL"},
        {4, "jP  ", "JPEG 2000"},
        {0, "\xFF\x4F\xFF\x51", "JPEG 2000"},
        {0, "\0\0\1\0"sv, "ICO"},
        {0, "8BPS", "Photoshop"},
        {0, "%PDF", "PDF"},
    };
    for (const Signature& signature : signatures) {
        if (has_signature(bytes, signature.offset, signature.bytes)) return signature.name;
    }
    const auto has_tag = [&](std::string_view tag) { return bytes.substr(0, 1024).contains(tag); };
    if (has_tag("<html") || has_tag("<!DOCTYPE html") || has_tag("<!doctype html")) return "an HTML page";
    if (has_tag("<svg")) return "SVG";
    return bytes.empty() ? "an empty file" : "data of an unknown format";
}

StoredImage decode_stored(std::string_view bytes) {
    if (bytes.starts_with("\xFF\xD8\xFF")) return decode_jpeg(bytes);
    if (bytes.starts_with("\x89PNG")) return decode_png(bytes);
    if (bytes.starts_with("RIFF") && has_signature(bytes, 8, "WEBP")) return decode_webp(bytes);
    if (bytes.starts_with("GIF8")) return decode_gif_or_bmp(bytes, "GIF");
    if (bytes.starts_with("BM")) return decode_gif_or_bmp(bytes, "BMP");
    throw_error("unsupported image format: expected JPEG, PNG, WebP, GIF or BMP, got {}",
                describe_unsupported_format(bytes));
}

Image apply_orientation(const Image& stored, int orientation) {
    const bool is_transposed = orientation >= 5;
    const bool flip_x = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
    const bool flip_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    Image oriented{is_transposed ? stored.height : stored.width, is_transposed ? stored.width : stored.height,
                   std::vector<uint8_t>(stored.rgb.size())};
    uint8_t* out = oriented.rgb.data();
    for (int y = 0; y < oriented.height; ++y) {
        for (int x = 0; x < oriented.width; ++x) {
            const size_t source_x = is_transposed ? y : x;
            const size_t source_y = is_transposed ? x : y;
            const size_t column = flip_x ? stored.width - 1 - source_x : source_x;
            const size_t row = flip_y ? stored.height - 1 - source_y : source_y;
            out = std::copy_n(&stored.rgb[3 * (row * stored.width + column)], 3, out);
        }
    }
    return oriented;
}

}  // namespace

void reserve_decode_memory(int64_t width, int64_t height, int bytes_per_pixel) {
    if (width > max_image_side || height > max_image_side || width * height > max_image_pixels) {
        throw_error("the image is too large: expected at most {} pixels and {} per side, got {}x{}", max_image_pixels,
                    max_image_side, width, height);
    }
    charge_memory(width * height * bytes_per_pixel);
}

void throw_corrupt_image(std::string_view format, std::string_view reason) {
    throw_error("cannot decode the {} image, which may be corrupt or truncated: {}", format, reason);
}

void flatten_alpha(const uint8_t* rgba, size_t pixel_count, uint8_t* rgb) {
    for (size_t i = 0; i < pixel_count; ++i, rgba += 4) {
        const int alpha = rgba[3];
        for (int c = 0; c < 3; ++c) *rgb++ = static_cast<uint8_t>((rgba[c] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
}

Image decode_image(std::string_view bytes) {
    StoredImage stored = [bytes] {
        const MemoryScope decoder_memory;
        return decode_stored(bytes);
    }();
    charge_memory(stored.image.rgb.capacity());
    const int orientation = read_exif_orientation(stored.exif);
    if (orientation == 1) return std::move(stored.image);
    charge_memory(stored.image.rgb.size());
    return apply_orientation(stored.image, orientation);
}

}  // namespace runnel
