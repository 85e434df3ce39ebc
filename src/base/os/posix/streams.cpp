#include "base/os/streams.h"

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <csignal>
#include <cstring>

#include <langinfo.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/error.h"

namespace runnel::os {

void configure_streams() {
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
}

int write_text(std::FILE* stream, std::string_view text) {
    return std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0 ? 0 : errno;
}

bool is_terminal(std::FILE* stream) {
    return isatty(fileno(stream)) == 1;
}

int get_terminal_width(std::FILE* stream) {
    winsize size{};
    return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

bool wait_for_input(std::chrono::milliseconds timeout) {
    pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&input, 1, static_cast<int>(timeout.count())) != 0;
}

bool wait_until_writable(std::FILE* stream, std::chrono::milliseconds timeout) {
    pollfd output{.fd = fileno(stream), .events = POLLOUT};
    return poll(&output, 1, static_cast<int>(timeout.count())) > 0;
}

// Reads the file descriptor directly, since /dev/stdin cannot be opened if it is a socket or another user's pipe.
size_t read_input(std::span<char> buffer) {
    while (true) {
        wait_for_input(std::chrono::milliseconds(-1));  // no timeout; the descriptor may be non-blocking
        const ssize_t byte_count = read(STDIN_FILENO, buffer.data(), buffer.size());
        if (byte_count >= 0 || errno == EBADF) return std::max<ssize_t>(byte_count, 0);
        if (errno != EINTR && errno != EAGAIN) throw_error("cannot read standard input: {}", std::strerror(errno));
    }
}

void use_utf8_locale() {
    if (std::setlocale(LC_CTYPE, "") == nullptr || std::string_view(nl_langinfo(CODESET)) != "UTF-8")
        std::setlocale(LC_CTYPE, "C.UTF-8");
}

}  // namespace runnel::os
