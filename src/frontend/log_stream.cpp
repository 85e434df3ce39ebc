#include "frontend/log_stream.h"

#include <format>

#include "base/log.h"
#include "base/os/streams.h"
#include "base/utf8.h"
#include "frontend/console.h"

namespace runnel {

void LogStream::write(std::string_view line) {
    constexpr std::chrono::milliseconds timeout{100};  // tolerates a slow reader; applies once per stall
    const std::lock_guard lock(mutex_);
    if (!os::wait_until_writable(stream_, dropped_count_ > 0 ? timeout.zero() : timeout)) {
        ++dropped_count_;
        ++dropped_log_line_count;
        return;
    }
    std::string text;
    if (dropped_count_ > 0)
        text = std::format("{} log lines were dropped because the log stream was blocked\n", dropped_count_);
    text += escape_log_line(line);
    text.resize(utf8::get_complete_size(std::string_view(text).substr(0, os::max_nonblocking_write_bytes - 1)));
    text += '\n';
    os::write_text(stream_, text);
    dropped_count_ = 0;
}

}  // namespace runnel
