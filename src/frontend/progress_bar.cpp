#include "frontend/progress_bar.h"

#include <algorithm>
#include <cstdio>
#include <format>

#include "base/file.h"
#include "base/os/streams.h"
#include "base/utf8.h"
#include "frontend/console.h"

namespace runnel {
namespace {

constexpr const char* erase_line = "\r\x1b[K";

std::string format_remaining_time(int64_t seconds) {
    if (seconds < 3600) return std::format("{}:{:02}", seconds / 60, seconds % 60);
    return std::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

}  // namespace

ProgressBar::ProgressBar(std::string label, Unit unit, NonTtyMode non_tty_mode)
    : label_(std::move(label)), unit_(unit), is_terminal_(os::is_terminal(stderr)), non_tty_mode_(non_tty_mode) {}

ProgressBar::~ProgressBar() {
    if (is_terminal_ && initial_done_ >= 0) os::write_text(stderr, erase_line);
}

void ProgressBar::update(int64_t done, int64_t total) {
    using namespace std::chrono_literals;
    if ((!is_terminal_ && non_tty_mode_ == NonTtyMode::Silent) || total <= 0) return;
    const Clock::time_point now = Clock::now();
    const Clock::duration interval =
        is_terminal_ ? 100ms : std::clamp<Clock::duration>(draw_time_ - start_time_, 1s, 1min);
    if (initial_done_ < 0 || done < initial_done_) {
        initial_done_ = done;
        start_time_ = now;
    } else if (now - draw_time_ < interval && done < total) {
        return;
    }
    draw_time_ = now;

    std::string line = format_line(done, total);
    if (!is_terminal_) return log_line(line);
    // Truncate to the terminal width, because erase_line cannot erase a wrapped line.
    const int columns = os::get_terminal_width(stderr);
    line.resize(utf8::get_complete_size(std::string_view(line).substr(0, (columns > 0 ? columns : 80) - 1)));
    os::write_text(stderr, erase_line + line);
}

std::string ProgressBar::format_line(int64_t done, int64_t total) const {
    const double fraction = std::clamp(static_cast<double>(done) / static_cast<double>(total), 0.0, 1.0);
    constexpr int bar_width = 16;
    const int filled_width = static_cast<int>(fraction * bar_width);
    std::string line = std::format("{:3}% [{}{}]", static_cast<int>(fraction * 100), std::string(filled_width, '='),
                                   std::string(bar_width - filled_width, ' '));
    if (unit_ == Unit::Bytes) line += " " + format_bytes(total);
    if (unit_ == Unit::Items) line += std::format(" {}/{}", done, total);

    const double seconds = std::chrono::duration<double>(draw_time_ - start_time_).count();
    if (seconds > 0.5 && done > initial_done_) {
        const double rate = static_cast<double>(done - initial_done_) / seconds;
        if (unit_ == Unit::Bytes) line += std::format(", {}/s", format_bytes(static_cast<int64_t>(rate)));
        const double remaining_seconds = static_cast<double>(total - done) / rate;
        line += std::format(", {} left", format_remaining_time(static_cast<int64_t>(remaining_seconds)));
    }
    return line + "  " + escape_control_chars(label_);
}

}  // namespace runnel
