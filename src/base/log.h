#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>

namespace runnel {

/// Receives one log line per call, without a newline, from any thread. The front end chooses the destination.
using LogSink = std::function<void(std::string_view)>;

/// Number of lines that any log of this process dropped because its output was not being read.
inline std::atomic<int64_t> dropped_log_line_count = 0;

inline void discard_log(std::string_view /*line*/) {}

}  // namespace runnel
