#include "service/image_url.h"

#include <algorithm>

#include <openssl/evp.h>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/file.h"
#include "base/request_memory.h"
#include "base/text.h"
#include "hub/http_client.h"

namespace runnel {
namespace {

constexpr std::chrono::seconds image_fetch_timeout{10};

bool has_scheme(const std::string& url, std::string_view scheme) {
    return to_lower(url.substr(0, scheme.size())) == scheme;
}

/// Accepts the standard and URL-safe alphabets, line breaks and missing padding, all of which clients send.
std::string decode_base64(std::string_view text) {
    charge_memory(2 * text.size());
    std::string digits(text.substr(0, text.find_last_not_of("= \r\n") + 1));
    std::erase_if(digits, [](char c) { return c == ' ' || c == '\r' || c == '\n'; });
    std::ranges::transform(digits, digits.begin(), [](char c) { return c == '-' ? '+' : c == '_' ? '/' : c; });
    const size_t byte_count = digits.size() * 3 / 4;
    digits.resize(round_up(digits.size(), size_t{4}), 'A');
    std::string bytes(digits.size() / 4 * 3, '\0');
    const int decoded_count =
        EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                        reinterpret_cast<const unsigned char*>(digits.data()), static_cast<int>(digits.size()));
    if (decoded_count != std::ssize(bytes) || digits.contains('=')) {
        const size_t offset =
            text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/-_ \r\n");
        throw_error("the data is not base64: invalid character at position {}", offset + 1);
    }
    bytes.resize(byte_count);
    return bytes;
}

/// Reads the file `name` under media_directory, checking the path after symbolic links are resolved. Every failure has
/// the same message, which reveals nothing about files outside the directory.
std::string read_media_file(std::string_view name, const std::filesystem::path& media_directory) {
    namespace fs = std::filesystem;
    constexpr size_t max_name_bytes = 4096;
    const fs::path root = fs::canonical(media_directory);
    std::error_code error;
    const fs::path file = name.size() > max_name_bytes ? fs::path() : fs::canonical(root / unescape_url(name), error);
    const bool is_inside = std::mismatch(root.begin(), root.end(), file.begin(), file.end()).first == root.end();
    if (!is_inside || !fs::is_regular_file(file, error))
        throw_error("there is no such file in the server's media directory");
    charge_memory(std::min<size_t>(fs::file_size(file), max_image_file_bytes));
    return read_file(file, max_image_file_bytes);
}

}  // namespace

std::string read_image_url(const std::string& url, const ImageOptions& options) {
    if (has_scheme(url, "data:")) {
        const size_t comma = url.find(',');
        if (comma == std::string::npos || !std::string_view(url).substr(0, comma).ends_with(";base64")) {
            throw_error("a data URL must look like data:image/png;base64,...");
        }
        return decode_base64(std::string_view(url).substr(comma + 1));
    }
    if (has_scheme(url, "http://") || has_scheme(url, "https://")) {
        if (!options.allow_remote_urls)
            throw_error("remote URLs are disabled; send a data URL, or see --allow-remote-images");
        charge_memory(max_image_file_bytes);
        return fetch_url(url, max_image_file_bytes, image_fetch_timeout);
    }
    if (constexpr std::string_view scheme = "file://"; has_scheme(url, scheme)) {
        if (options.media_directory.empty())
            throw_error("file URLs are disabled; send a data URL, or see --media-path");
        return read_media_file(std::string_view(url).substr(scheme.size()), options.media_directory);
    }
    if (url.find_first_of(":.") != std::string::npos)
        throw_error("the URL must start with data:, http://, https:// or file://");
    return decode_base64(url);
}

}  // namespace runnel
