#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <new>

#include <png.h>

#include "image/codecs.h"

namespace runnel {
namespace {

/// Wraps libpng's reader for an in-memory file and converts its errors to Error exceptions.
class PngReader {
public:
    explicit PngReader(std::string_view bytes) : remaining_(bytes) {
        png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, handle_error, [](png_structp, png_const_charp) {});
        info = png_create_info_struct(png);
        if (!info) {
            png_destroy_read_struct(&png, nullptr, nullptr);
            throw std::bad_alloc();
        }
        png_set_read_fn(png, this, read_bytes);
    }
    ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }
    PngReader(const PngReader&) = delete;
    PngReader& operator=(const PngReader&) = delete;

    /// Runs `call`, which must create no object with a destructor, because libpng reports errors with longjmp.
    template <typename Call>
    void run_guarded(const Call& call) {
        if (setjmp(png_jmpbuf(png)) != 0) throw_corrupt_image("PNG", reason_);
        call();
    }

    png_structp png = nullptr;
    png_infop info = nullptr;

private:
    [[noreturn]] static void handle_error(png_structp png, png_const_charp reason) {
        auto& reader = *static_cast<PngReader*>(png_get_error_ptr(png));
        std::snprintf(reader.reason_, sizeof reader.reason_, "%s", reason);
        png_longjmp(png, 1);
    }

    static void read_bytes(png_structp png, png_bytep out, size_t size) {
        std::string_view& remaining = static_cast<PngReader*>(png_get_io_ptr(png))->remaining_;
        if (size > remaining.size()) png_error(png, "unexpected end of data");
        std::memcpy(out, remaining.data(), size);
        remaining.remove_prefix(size);
    }

    std::string_view remaining_;
    char reason_[256]{};
};

}  // namespace

StoredImage decode_png(std::string_view bytes) {
    PngReader reader(bytes);
    png_structp png = reader.png;
    png_infop info = reader.info;
    reader.run_guarded([&] {
        png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // reserve_decode_memory checks the size
        // Skips all ancillary chunks except tRNS and eXIf, because a compressed text chunk can expand to gigabytes.
        png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
        png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
        png_read_info(png, info);
    });
    const size_t width = png_get_image_width(png, info);
    const size_t height = png_get_image_height(png, info);
    reserve_decode_memory(static_cast<int64_t>(width), static_cast<int64_t>(height), 4);

    reader.run_guarded([&] {
        png_set_expand(png);  // expands palettes, samples of fewer than 8 bits, and tRNS
        png_set_strip_16(png);
        png_set_gray_to_rgb(png);
        png_set_interlace_handling(png);
        png_read_update_info(png, info);
    });
    const size_t row_bytes = png_get_rowbytes(png, info);
    std::vector<uint8_t> pixels(row_bytes * height);
    std::vector<png_bytep> rows(height);
    for (size_t y = 0; y < height; ++y) rows[y] = &pixels[y * row_bytes];
    reader.run_guarded([&] {
        png_read_image(png, rows.data());
        png_read_end(png, info);
    });
    if (png_get_channels(png, info) == 4) {
        flatten_alpha(pixels.data(), width * height, pixels.data());
        pixels.resize(3 * width * height);
    }

    StoredImage stored{{static_cast<int>(width), static_cast<int>(height), std::move(pixels)}, {}};
    png_uint_32 exif_size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png, info, &exif_size, &exif)) stored.exif.assign(exif, exif + exif_size);
    return stored;
}

}  // namespace runnel
