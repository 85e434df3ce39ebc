// Parses the orientation tag directly, because no EXIF library is packaged for all of Runnel's platforms.

#include <cstdint>

#include "image/codecs.h"

namespace runnel {

/// EXIF data is a TIFF file: the byte order, the number 42 and the offset of an image file directory (IFD). The IFD has
/// an entry count and 12-byte entries, each with a tag, a type, a count and a value.
int read_exif_orientation(std::string_view exif) {
    constexpr uint32_t orientation_tag = 0x0112;
    constexpr uint32_t short_type = 3;
    if (exif.starts_with(exif_signature)) exif.remove_prefix(exif_signature.size());
    const bool is_big_endian = exif.starts_with("MM");
    const auto read_uint = [&](size_t offset, size_t byte_count) {  // returns 0 if out of bounds
        uint32_t value = 0;
        for (size_t i = 0; i < byte_count && offset + byte_count <= exif.size(); ++i)
            value = value << 8 | static_cast<uint8_t>(exif[is_big_endian ? offset + i : offset + byte_count - 1 - i]);
        return value;
    };
    if (!(is_big_endian || exif.starts_with("II")) || read_uint(2, 2) != 42) return 1;
    const size_t ifd_offset = read_uint(4, 4);
    for (size_t i = 0; i < read_uint(ifd_offset, 2); ++i) {
        const size_t entry_offset = ifd_offset + 2 + 12 * i;
        if (read_uint(entry_offset, 2) != orientation_tag) continue;
        const uint32_t value = read_uint(entry_offset + 8, 2);
        const bool is_one_short = read_uint(entry_offset + 2, 2) == short_type && read_uint(entry_offset + 4, 4) == 1;
        return is_one_short && value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
    }
    return 1;
}

}  // namespace runnel
