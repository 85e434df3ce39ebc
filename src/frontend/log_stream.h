#pragma once

#include <cstdio>
#include <mutex>
#include <string_view>

namespace runnel {

/// A log writer that does not stall the server: while the stream is not writable, lines are dropped and counted.
class LogStream {
public:
    /// `stream` must outlive this object.
    explicit LogStream(std::FILE* stream) : stream_(stream) {}

    /// Thread-safe.
    void write(std::string_view line);

private:
    std::FILE* stream_;
    std::mutex mutex_;
    int64_t dropped_count_ = 0;  ///< since the last successful write
};

}  // namespace runnel
