#include <memory>

#include <webp/demux.h>

#include "image/codecs.h"

namespace runnel {

StoredImage decode_webp(std::string_view bytes) {
    const WebPData data{reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
    int width = 0;
    int height = 0;
    if (!WebPGetInfo(data.bytes, data.size, &width, &height)) throw_corrupt_image("WebP", "invalid header");
    reserve_decode_memory(width, height, 12);

    // The animation decoder also reads still images. It returns the first frame as RGBA.
    const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                               WebPAnimDecoderDelete);
    WebPAnimInfo canvas{};
    uint8_t* rgba = nullptr;
    int timestamp = 0;
    if (!decoder || !WebPAnimDecoderGetInfo(decoder.get(), &canvas) ||
        !WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp)) {
        throw_corrupt_image("WebP", "invalid or missing pixel data");
    }
    const size_t pixel_count = size_t{canvas.canvas_width} * canvas.canvas_height;
    StoredImage stored{{static_cast<int>(canvas.canvas_width), static_cast<int>(canvas.canvas_height), {}}, {}};
    stored.image.rgb.resize(3 * pixel_count);
    flatten_alpha(rgba, pixel_count, stored.image.rgb.data());

    WebPChunkIterator exif{};
    if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF", 1, &exif)) {
        stored.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
        WebPDemuxReleaseChunkIterator(&exif);
    }
    return stored;
}

}  // namespace runnel
