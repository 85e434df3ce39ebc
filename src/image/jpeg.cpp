#include <csetjmp>
#include <cstdio>

#include <jerror.h>
#include <jpeglib.h>

#include "image/codecs.h"

namespace runnel {
namespace {

/// Wraps libjpeg's decompressor and converts its errors to Error exceptions.
class JpegReader {
public:
    JpegReader() {
        info.err = jpeg_std_error(&errors_);
        info.client_data = this;
        errors_.error_exit = handle_error;
        errors_.emit_message = handle_warning;
        progress_.progress_monitor = check_scan_count;
        run_guarded([&] { jpeg_create_decompress(&info); });
        info.progress = &progress_;
    }
    ~JpegReader() { jpeg_destroy_decompress(&info); }
    JpegReader(const JpegReader&) = delete;
    JpegReader& operator=(const JpegReader&) = delete;

    /// Runs `call`, which must create no object with a destructor, because libjpeg reports errors with longjmp.
    template <typename Call>
    void run_guarded(const Call& call) {
        if (setjmp(jump_buffer_) != 0) throw_corrupt_image("JPEG", reason_);
        call();
    }

    jpeg_decompress_struct info{};

private:
    static JpegReader& from_common(j_common_ptr common) { return *static_cast<JpegReader*>(common->client_data); }

    [[noreturn]] static void handle_error(j_common_ptr common) {
        common->err->format_message(common, from_common(common).reason_);
        std::longjmp(from_common(common).jump_buffer_, 1);
    }

    /// Treats missing or corrupt data as an error; libjpeg would only warn and output gray pixels. Other warnings are
    /// ignored, because valid camera files trigger them.
    static void handle_warning(j_common_ptr common, int /*level*/) {
        const int code = common->err->msg_code;
        if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)
            handle_error(common);
    }

    /// Encoders write about ten progressive scans. Each scan costs a pass over the image, however few bytes it has.
    static void check_scan_count(j_common_ptr common) {
        constexpr int max_scans = 100;
        JpegReader& reader = from_common(common);
        if (reader.info.input_scan_number <= max_scans) return;
        std::snprintf(reader.reason_, sizeof reader.reason_, "more than %d progressive scans", max_scans);
        std::longjmp(reader.jump_buffer_, 1);
    }

    jpeg_error_mgr errors_{};
    jpeg_progress_mgr progress_{};
    std::jmp_buf jump_buffer_{};
    char reason_[JMSG_LENGTH_MAX]{};
};

/// Converts `row` in place. CMYK values are inverted (255 is no ink), as Adobe software writes them.
void cmyk_to_rgb(std::vector<uint8_t>& row) {
    const size_t pixel_count = row.size() / 4;
    for (size_t i = 0; i < pixel_count; ++i) {
        const int black = row[4 * i + 3];
        for (size_t c = 0; c < 3; ++c) row[3 * i + c] = static_cast<uint8_t>((row[4 * i + c] * black + 127) / 255);
    }
}

}  // namespace

StoredImage decode_jpeg(std::string_view bytes) {
    JpegReader reader;
    jpeg_decompress_struct& info = reader.info;
    reader.run_guarded([&] {
        jpeg_mem_src(&info, reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
        jpeg_save_markers(&info, JPEG_APP0 + 1, 0xFFFF);
        jpeg_read_header(&info, TRUE);
    });
    const int coefficient_bytes = jpeg_has_multiple_scans(&info) ? 2 * info.num_components : 0;
    reserve_decode_memory(info.image_width, info.image_height, 3 + coefficient_bytes);

    StoredImage stored{{static_cast<int>(info.image_width), static_cast<int>(info.image_height), {}}, {}};
    for (auto* marker = info.marker_list; marker && stored.exif.empty(); marker = marker->next) {
        const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
        if (content.starts_with(exif_signature)) stored.exif = content;
    }

    const bool is_cmyk = info.jpeg_color_space == JCS_CMYK || info.jpeg_color_space == JCS_YCCK;
    info.out_color_space = is_cmyk ? JCS_CMYK : JCS_RGB;
    reader.run_guarded([&] { jpeg_start_decompress(&info); });
    std::vector<uint8_t>& rgb = stored.image.rgb;
    rgb.reserve(size_t{3} * info.output_width * info.output_height);
    std::vector<uint8_t> row(static_cast<size_t>(info.output_components) * info.output_width);
    while (info.output_scanline < info.output_height) {
        uint8_t* destination = row.data();
        reader.run_guarded([&] { jpeg_read_scanlines(&info, &destination, 1); });
        if (is_cmyk) cmyk_to_rgb(row);
        rgb.insert(rgb.end(), row.data(), row.data() + size_t{3} * info.output_width);
    }
    reader.run_guarded([&] { jpeg_finish_decompress(&info); });
    return stored;
}

}  // namespace runnel
