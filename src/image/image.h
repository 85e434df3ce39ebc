#pragma once

#include <cstdint>
#include <vector>

#include "base/digest.h"

namespace runnel {

/// An 8-bit RGB image in row-major order, with any EXIF orientation applied.
struct Image {
    int width = 0;
    int height = 0;
    std::vector<uint8_t> rgb;
};

/// One input of the vision tower, already resized: a grid tile, a thumbnail or an untiled image.
struct ImageTile {
    Image image;
    int token_count = 0;  ///< embeddings that the vision tower produces
    Sha256 digest{};      ///< covers the dimensions and the pixels
};

}  // namespace runnel
