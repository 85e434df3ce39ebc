#pragma once

#include <cstdlib>

namespace runnel {

/// Returns whether RUNNEL_TEST_GPU is set. The tests then use the real or emulated GPU, and fail if there is none.
inline bool should_test_gpu() {
    return std::getenv("RUNNEL_TEST_GPU") != nullptr;
}

}  // namespace runnel
