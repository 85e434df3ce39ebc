#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "base/log.h"
#include "hub/http_client.h"

namespace runnel::hub {

/// The Hub responded with a transient error status: 408, 429 or 5xx.
class BusyError : public NetworkError {
public:
    BusyError(const std::string& message, std::optional<std::chrono::seconds> delay)
        : NetworkError(message), retry_after(delay) {}

    std::optional<std::chrono::seconds> retry_after;
};

/// Sleeps for `duration`. Throws Error as soon as `stop` is requested.
void sleep_unless_interrupted(std::chrono::milliseconds duration, const std::stop_token& stop);

/// Exponential backoff between the attempts of one request.
class Backoff {
public:
    Backoff(std::chrono::seconds max_total_delay, LogSink log, std::stop_token stop)
        : remaining_delay_(max_total_delay), log_(std::move(log)), stop_(std::move(stop)) {}

    /// Logs `error` and sleeps. Returns false without sleeping if the retry count or total delay is exhausted.
    bool wait_before_retry(const NetworkError& error);

private:
    std::chrono::milliseconds remaining_delay_;
    LogSink log_;
    std::stop_token stop_;
    int retry_count_ = 0;
};

}  // namespace runnel::hub
