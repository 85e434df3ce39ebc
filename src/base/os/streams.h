#pragma once

#include <chrono>
#include <cstddef>
#include <cstdio>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace runnel::os {

/// Disables newline translation and enables ANSI escape sequences. Makes a broken pipe or an exceeded file size limit
/// fail the write instead of killing the process.
void configure_streams();
/// Writes and flushes `text`, which must be complete UTF-8. Returns 0 or an errno value (EPIPE for a broken pipe).
int write_text(std::FILE* stream, std::string_view text);

bool is_terminal(std::FILE* stream);
/// Returns the terminal width in columns, or 0 if it is unknown.
int get_terminal_width(std::FILE* stream);

/// Returns true if standard input has data or reaches end of file within `timeout`.
bool wait_for_input(std::chrono::milliseconds timeout);
/// Blocks until standard input, of any file type, has data. Returns the number of bytes read, or 0 at end of file.
size_t read_input(std::span<char> buffer);
/// Returns true if `stream` can accept max_nonblocking_write_bytes within `timeout`. Always true on Windows.
bool wait_until_writable(std::FILE* stream, std::chrono::milliseconds timeout);
constexpr size_t max_nonblocking_write_bytes = 4096;

#if defined(_WIN32)
/// Reads a line, without its line ending, using the console's editing and history. Lines pasted together are returned
/// as one string, separated by LF. Returns nullopt after Ctrl-C. Throws Error if the read fails.
std::optional<std::string> read_console_line();
#else
/// Sets LC_CTYPE to the user's locale if that uses UTF-8, and to C.UTF-8 otherwise.
void use_utf8_locale();
#endif

}  // namespace runnel::os
