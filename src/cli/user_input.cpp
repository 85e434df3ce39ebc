#include "cli/user_input.h"

#include <array>

#include "base/error.h"
#include "base/file.h"
#include "base/os/streams.h"
#include "frontend/console.h"
#include "image/decode.h"
#include "service/image_url.h"

namespace runnel {
namespace {

constexpr size_t max_prompt_bytes = 16 << 20;

std::string strip_trailing_newlines(std::string text) {
    text.erase(text.find_last_not_of('\n') + 1);
    return text;
}

}  // namespace

std::string read_prompt_file(const std::filesystem::path& path) {
    return strip_trailing_newlines(read_text_file(path, max_prompt_bytes));
}

std::string read_piped_prompt() {
    if (!os::wait_for_input(std::chrono::seconds(3))) {
        log_line("note: waiting for standard input; add </dev/null if none is coming");
    }
    std::string bytes;
    std::array<char, 1 << 16> buffer{};
    while (const size_t byte_count = os::read_input(buffer)) {
        bytes.append(buffer.data(), byte_count);
        if (bytes.size() > max_prompt_bytes) {
            throw_error("standard input is larger than the limit of {}", format_bytes(max_prompt_bytes));
        }
    }
    return strip_trailing_newlines(decode_text(bytes, "standard input"));
}

ImageInput read_image_file(const std::filesystem::path& path) {
    const std::string bytes = read_file(path, max_image_file_bytes);
    try {
        return {.decoded = std::make_shared<const Image>(decode_image(bytes)), .field_name = path.string()};
    } catch (const Error& error) {
        throw_error("{}: {}", path.string(), error.what());
    }
}

}  // namespace runnel
