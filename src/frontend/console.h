#pragma once

#include <string>
#include <string_view>

namespace runnel {

/// Writes one line to stderr. Thread-safe, and usable as a LogSink.
void log_line(std::string_view line);

/// Escapes control characters and line separators, so that text in `line` cannot start a new log line.
std::string escape_log_line(std::string_view line);

/// Thrown when stdout is a broken pipe. main() then exits with status 0.
struct OutputClosed {};

/// Writes `text` to stdout and flushes. Throws OutputClosed on a broken pipe and Error on any other write error.
void write_output(std::string_view text);

/// Replaces control characters other than newline and tab with \xNN, which prevents terminal escape injection.
std::string escape_control_chars(std::string_view text);

}  // namespace runnel
