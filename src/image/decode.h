#pragma once

#include <cstdint>
#include <string_view>

#include "image/image.h"

namespace runnel {

/// This limit allows 50-megapixel photos and bounds a decoded image at 192 MiB.
constexpr int64_t max_image_pixels = int64_t{1} << 26;
constexpr int max_image_side = 65535;

/// Decodes a JPEG, PNG, WebP, GIF or BMP file, applies its EXIF orientation and composites it over white. Throws Error
/// for another format, for a corrupt or truncated file and, before allocating, for dimensions above the limits.
Image decode_image(std::string_view bytes);

}  // namespace runnel
