#include "base/os/streams.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

#include <fcntl.h>
#include <io.h>

#include "base/error.h"
#include "base/os/windows/api.h"

namespace runnel::os {
namespace {

HANDLE get_handle(std::FILE* stream) {
    return reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(stream)));  // NOLINT(performance-no-int-to-ptr)
}

/// Returns true if more characters arrive within 20 ms, as in a multi-line paste. Ignores key-up events.
bool has_pending_input() {
    Sleep(20);
    std::array<INPUT_RECORD, 64> events{};
    DWORD event_count = 0;
    PeekConsoleInputW(get_handle(stdin), events.data(), events.size(), &event_count);
    return std::any_of(events.begin(), events.begin() + event_count, [](const INPUT_RECORD& event) {
        return event.EventType == KEY_EVENT && event.Event.KeyEvent.bKeyDown &&
               event.Event.KeyEvent.uChar.UnicodeChar != 0;
    });
}

}  // namespace

void configure_streams() {
    for (std::FILE* stream : {stdout, stderr}) {
        _setmode(_fileno(stream), _O_BINARY);
        if (DWORD mode = 0; GetConsoleMode(get_handle(stream), &mode))
            SetConsoleMode(get_handle(stream), mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING);
    }
}

/// Writes UTF-16 to a console, which works with any code page.
int write_text(std::FILE* stream, std::string_view text) {
    if (is_terminal(stream)) {
        const std::wstring units = to_utf16(text);
        DWORD written = 0;
        return units.empty() || WriteConsoleW(get_handle(stream), units.data(), units.size(), &written, nullptr) ? 0
                                                                                                                 : EIO;
    }
    _doserrno = 0;
    if (std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0) return 0;
    return _doserrno == ERROR_NO_DATA || _doserrno == ERROR_PIPE_NOT_CONNECTED ? EPIPE : errno;
}

/// Uses GetConsoleMode because _isatty also returns true for the NUL device.
bool is_terminal(std::FILE* stream) {
    DWORD mode = 0;
    return GetConsoleMode(get_handle(stream), &mode);
}

int get_terminal_width(std::FILE* stream) {
    CONSOLE_SCREEN_BUFFER_INFO screen{};
    return GetConsoleScreenBufferInfo(get_handle(stream), &screen) ? screen.srWindow.Right - screen.srWindow.Left + 1
                                                                   : 0;
}

/// Polls, because pipes are not waitable. PeekNamedPipe fails for other file types and for a closed pipe.
bool wait_for_input(std::chrono::milliseconds timeout) {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    for (DWORD ready_bytes = 0;
         PeekNamedPipe(get_handle(stdin), nullptr, 0, nullptr, &ready_bytes, nullptr) && ready_bytes == 0; Sleep(10)) {
        if (std::chrono::steady_clock::now() >= deadline) return false;
    }
    return true;
}

size_t read_input(std::span<char> buffer) {
    DWORD byte_count = 0;
    if (ReadFile(get_handle(stdin), buffer.data(), buffer.size(), &byte_count, nullptr)) return byte_count;
    const DWORD error_code = GetLastError();
    if (error_code == ERROR_BROKEN_PIPE || error_code == ERROR_HANDLE_EOF || error_code == ERROR_INVALID_HANDLE)
        return 0;
    throw_error("cannot read standard input: {}", format_last_error());
}

bool wait_until_writable(std::FILE* /*stream*/, std::chrono::milliseconds /*timeout*/) {
    return true;
}

std::optional<std::string> read_console_line() {
    std::wstring line;
    std::array<wchar_t, 8192> buffer{};  // the maximum line length of older consoles
    while (!line.ends_with(L'\n') || has_pending_input()) {
        DWORD unit_count = 0;
        const bool succeeded = ReadConsoleW(get_handle(stdin), buffer.data(), buffer.size(), &unit_count, nullptr);
        if (!succeeded && GetLastError() != ERROR_OPERATION_ABORTED)
            throw_error("cannot read the console: {}", format_last_error());
        if (unit_count == 0) return std::nullopt;
        line.append(buffer.data(), unit_count);
    }
    std::erase(line, L'\r');
    line.pop_back();
    return to_utf8(line);
}

}  // namespace runnel::os
