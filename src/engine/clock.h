#pragma once

#include <chrono>

namespace runnel {

using Clock = std::chrono::steady_clock;

inline double get_elapsed_seconds(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace runnel
