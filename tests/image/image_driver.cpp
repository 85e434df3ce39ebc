// Usage: image_driver decode < FILE
// Usage: image_driver tile bilinear|bicubic MIN_TILES MAX_TILES THUMBNAIL < FILE
//
// Writes each image or tile to stdout in binary PPM format, and each special token as a line of text.

#include <iostream>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "chat/chat_format.h"
#include "image/decode.h"
#include "image/tiling.h"

namespace {

void write_ppm(const runnel::Image& image) {
    std::cout << "P6 " << image.width << ' ' << image.height << " 255\n";
    std::cout.write(reinterpret_cast<const char*>(image.rgb.data()), static_cast<std::streamsize>(image.rgb.size()));
}

}  // namespace

int main(int argc, char** argv) try {
    using namespace runnel;
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    const Image image = decode_image(read_file("/dev/stdin", size_t{1} << 28));
    if (arguments.at(0) == "decode") {
        write_ppm(image);
        return 0;
    }
    const TilingOptions options{
        .filter = arguments.at(1) == "bicubic" ? ResampleFilter::Bicubic : ResampleFilter::Bilinear,
        .min_tiles = std::stoi(arguments.at(2)),
        .max_tiles = std::stoi(arguments.at(3)),
        .use_thumbnail = arguments.at(4) == "1",
    };
    for (const ImagePromptPart& part : detect_chat_format().render_image(tile_image(image, options))) {
        if (part.tile) {
            write_ppm(part.tile->image);
        } else {
            std::cout << part.delimiter << '\n';
        }
    }
    return 0;
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return dynamic_cast<const runnel::Error*>(&error) ? 1 : 2;
}
