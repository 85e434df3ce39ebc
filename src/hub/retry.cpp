#include "hub/retry.h"

#include <condition_variable>
#include <format>
#include <mutex>

namespace runnel::hub {
namespace {

constexpr int max_busy_retries = 5;
constexpr int max_connection_retries = 2;  // lower, because each attempt may take a minute to fail
constexpr std::chrono::milliseconds initial_retry_delay{500};

}  // namespace

void sleep_unless_interrupted(std::chrono::milliseconds duration, const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, stop, duration, [] { return false; });
    check_interrupt(stop);
}

bool Backoff::wait_before_retry(const NetworkError& error) {
    const auto* busy = dynamic_cast<const BusyError*>(&error);
    const int max_retries = busy != nullptr ? max_busy_retries : max_connection_retries;
    std::chrono::milliseconds delay = initial_retry_delay * (1 << retry_count_);
    if (busy != nullptr && busy->retry_after) delay = *busy->retry_after;
    if (retry_count_ >= max_retries || delay > remaining_delay_) return false;
    ++retry_count_;
    remaining_delay_ -= delay;
    log_(std::format("{}; retry {} of {} in {:g} s", error.what(), retry_count_, max_retries,
                     std::chrono::duration<double>(delay).count()));
    sleep_unless_interrupted(delay, stop_);
    return true;
}

}  // namespace runnel::hub
