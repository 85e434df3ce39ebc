#include <algorithm>
#include <cstdlib>
#include <memory>

#include <stb_image.h>

#include "image/codecs.h"

namespace runnel {
namespace {

/// Input callbacks that detect truncation, because stb_image substitutes zeros for missing data.
struct StbSource {
    std::string_view remaining;
    bool is_truncated = false;

    static int read(void* user, char* out, int size) {
        auto& source = *static_cast<StbSource*>(user);
        const size_t copied_bytes = source.remaining.copy(out, size);
        source.remaining.remove_prefix(copied_bytes);
        source.is_truncated = source.is_truncated || copied_bytes == 0;
        return static_cast<int>(copied_bytes);
    }

    static void skip(void* user, int size) {
        auto& source = *static_cast<StbSource*>(user);
        source.remaining.remove_prefix(std::min<size_t>(size, source.remaining.size()));
    }

    static int is_eof(void* user) { return static_cast<StbSource*>(user)->remaining.empty() ? 1 : 0; }
};

}  // namespace

StoredImage decode_gif_or_bmp(std::string_view bytes, std::string_view format) {
    constexpr stbi_io_callbacks callbacks{StbSource::read, StbSource::skip, StbSource::is_eof};
    int width = 0;
    int height = 0;
    int channel_count = 0;
    StbSource source{bytes};
    if (!stbi_info_from_callbacks(&callbacks, &source, &width, &height, &channel_count) || width <= 0 || height == 0)
        throw_corrupt_image(format, "invalid header or unsupported compression");
    // The height is negative in a top-down BMP file.
    reserve_decode_memory(width, std::abs(int64_t{height}), format == "GIF" ? 9 : 7);

    source = {bytes};
    const std::unique_ptr<uint8_t, void (*)(void*)> rgba(
        stbi_load_from_callbacks(&callbacks, &source, &width, &height, &channel_count, 4), stbi_image_free);
    if (!rgba || source.is_truncated) throw_corrupt_image(format, "invalid or missing pixel data");
    const size_t pixel_count = static_cast<size_t>(width) * height;
    StoredImage stored{{width, height, std::vector<uint8_t>(3 * pixel_count)}, {}};
    flatten_alpha(rgba.get(), pixel_count, stored.image.rgb.data());
    return stored;
}

}  // namespace runnel
