#include "frontend/console.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <format>

#include "base/error.h"
#include "base/os/streams.h"
#include "base/utf8.h"

namespace runnel {
namespace {

std::string escape_controls(std::string_view text, bool escape_line_breaks) {
    std::string escaped;
    while (!text.empty()) {
        const utf8::DecodedCharacter next = utf8::decode(text);
        const bool is_control = next.code_point < 0x20 || (next.code_point >= 0x7F && next.code_point < 0xA0);
        const bool is_line_break = next.code_point == '\n' || next.code_point == 0x2028 || next.code_point == 0x2029;
        if (is_line_break ? escape_line_breaks : is_control && next.code_point != '\t') {
            const auto code = static_cast<unsigned>(next.code_point);
            escaped += is_control ? std::format("\\x{:02x}", code) : std::format("\\u{:04x}", code);
        } else {
            utf8::append(escaped, next.code_point);
        }
        text.remove_prefix(next.size);
    }
    return escaped;
}

}  // namespace

void log_line(std::string_view line) {
    os::write_text(stderr, escape_log_line(line) + "\n");  // one write, so lines do not interleave
}

void write_output(std::string_view text) {
    const int error_number = os::write_text(stdout, text);
    if (error_number == EPIPE) throw OutputClosed();
    if (error_number != 0) throw_error("cannot write to standard output: {}", std::strerror(error_number));
}

std::string escape_control_chars(std::string_view text) {
    return escape_controls(text, /*escape_line_breaks=*/false);
}

std::string escape_log_line(std::string_view line) {
    return escape_controls(line, /*escape_line_breaks=*/true);
}

}  // namespace runnel
