#include "base/file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <format>
#include <fstream>

#include <iconv.h>

#include "base/error.h"
#include "base/utf8.h"

namespace runnel {
namespace {

/// Converts `bytes`, which must start with a UTF-16 byte-order mark, to UTF-8.
std::string utf16_to_utf8(std::string bytes, std::string_view source) {
    std::string text(bytes.size() / 2 * 3, '\0');
    char* in = bytes.data();
    char* out = text.data();
    size_t in_remaining = bytes.size();
    size_t out_remaining = text.size();
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(converter) == -1)
        throw_error("{} is UTF-16, which this system cannot convert", source);
    iconv(converter, &in, &in_remaining, &out, &out_remaining);
    iconv_close(converter);
    if (in_remaining != 0)
        throw_error("{} starts as UTF-16 but has an invalid sequence at byte {}", source, bytes.size() - in_remaining);
    text.resize(text.size() - out_remaining);
    return text;
}

void normalize_line_endings(std::string& text) {
    size_t output_size = std::min(text.find('\r'), text.size());
    for (size_t i = output_size; i < text.size(); ++i) {
        if (text[i] != '\r' || text[i + 1] != '\n') text[output_size++] = text[i] == '\r' ? '\n' : text[i];
    }
    text.resize(output_size);
}

/// Removes byte-order marks at any offset, because concatenating files leaves them inside `text`.
void remove_byte_order_marks(std::string& text) {
    constexpr std::string_view mark = "\xEF\xBB\xBF";
    size_t output_size = std::min(text.find(mark), text.size());
    for (size_t i = output_size; i < text.size();) {
        if (std::string_view(text).substr(i).starts_with(mark)) {
            i += mark.size();
        } else {
            text[output_size++] = text[i++];
        }
    }
    text.resize(output_size);
}

void validate_text(std::string_view text, std::string_view source) {
    for (size_t offset = 0; offset < text.size();) {
        const utf8::DecodedCharacter decoded = utf8::decode(text.substr(offset));
        if (!decoded.is_valid || decoded.code_point == 0) {
            const auto line_number = 1 + std::count(text.begin(), text.begin() + offset, '\n');
            throw_error(
                "{} is not UTF-8 text: {} has the byte 0x{:02X}, as {} would; save it as UTF-8", source,
                text.contains('\n') ? std::format("line {}", line_number) : "it", static_cast<uint8_t>(text[offset]),
                decoded.is_valid ? "UTF-16 without a byte-order mark, UTF-32 or a binary file" : "a legacy encoding");
        }
        offset += decoded.size;
    }
}

}  // namespace

std::string read_file(const std::filesystem::path& path, size_t max_bytes) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw_error("cannot open {}: {}", path.string(), std::strerror(errno));
    const auto check_size = [&](size_t size) {
        if (size <= max_bytes) return;
        throw_error("{} is larger than the limit of {}", path.string(), format_bytes(static_cast<int64_t>(max_bytes)));
    };
    std::string bytes;
    std::error_code size_error;  // set for a pipe
    if (const uintmax_t size = std::filesystem::file_size(path, size_error); !size_error) {
        check_size(size);
        bytes.reserve(size);
    }
    std::array<char, 1 << 16> buffer{};
    while (file.read(buffer.data(), buffer.size()) || file.gcount() > 0) {
        check_size(bytes.size() + file.gcount());
        bytes.append(buffer.data(), file.gcount());
    }
    if (file.bad()) throw_error("cannot read {}: {}", path.string(), std::strerror(errno));
    return bytes;
}

std::string decode_text(std::string_view bytes, std::string_view source) {
    std::string text(bytes);
    if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) text = utf16_to_utf8(std::move(text), source);
    normalize_line_endings(text);
    validate_text(text, source);
    remove_byte_order_marks(text);
    return text;
}

std::string read_text_file(const std::filesystem::path& path, size_t max_bytes) {
    return decode_text(read_file(path, max_bytes), path.string());
}

std::string format_bytes(int64_t bytes) {
    if (bytes < 1024) return std::format("{} bytes", bytes);
    constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
    double amount = static_cast<double>(bytes) / 1024;
    size_t unit_index = 0;
    for (; amount >= 1024 && unit_index + 1 < units.size(); ++unit_index) amount /= 1024;
    return std::format("{:.1f} {}", amount, units[unit_index]);
}

}  // namespace runnel
