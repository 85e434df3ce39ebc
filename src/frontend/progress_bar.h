#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace runnel {

/// A one-line progress display on stderr with the percentage, the rate and the remaining time.
class ProgressBar {
public:
    enum class Unit { Bytes, Items, None };
    /// The behavior when stderr is not a terminal. `Log` writes lines at intervals that grow from 1 to 60 seconds.
    enum class NonTtyMode { Silent, Log };

    ProgressBar(std::string label, Unit unit, NonTtyMode non_tty_mode = NonTtyMode::Silent);
    /// Erases the line.
    ~ProgressBar();
    ProgressBar(const ProgressBar&) = delete;
    ProgressBar& operator=(const ProgressBar&) = delete;

    /// Redraws at most every 100 ms, so frequent calls are cheap.
    void update(int64_t done, int64_t total);

private:
    using Clock = std::chrono::steady_clock;

    std::string format_line(int64_t done, int64_t total) const;

    std::string label_;
    Unit unit_;
    bool is_terminal_;
    NonTtyMode non_tty_mode_;
    int64_t initial_done_ = -1;  ///< excluded from the rate, so that a resumed download is measured correctly
    Clock::time_point start_time_;
    Clock::time_point draw_time_;
};

}  // namespace runnel
