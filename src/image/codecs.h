#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "image/image.h"

// Declarations shared by decode_image and the decoders of the individual formats.

namespace runnel {

/// A decoded image before its EXIF orientation is applied.
struct StoredImage {
    Image image;
    std::string exif;  ///< empty if the file has none
};

StoredImage decode_jpeg(std::string_view bytes);
StoredImage decode_png(std::string_view bytes);
StoredImage decode_webp(std::string_view bytes);
/// `format` is "GIF" or "BMP".
StoredImage decode_gif_or_bmp(std::string_view bytes, std::string_view format);

/// Charges the decoder's peak memory to the request. Throws Error if the dimensions exceed the limits in decode.h.
void reserve_decode_memory(int64_t width, int64_t height, int bytes_per_pixel);

[[noreturn]] void throw_corrupt_image(std::string_view format, std::string_view reason);

constexpr std::string_view exif_signature{"Exif\0\0", 6};

/// Returns the orientation (1 to 8) from `exif`, which may start with exif_signature. Returns 1 for malformed data.
int read_exif_orientation(std::string_view exif);

/// Composites RGBA pixels over a white background. `rgb` may alias `rgba`.
void flatten_alpha(const uint8_t* rgba, size_t pixel_count, uint8_t* rgb);

}  // namespace runnel
