#pragma once

#include <memory>

#include "base/log.h"
#include "ops/backend.h"

namespace runnel {

struct GpuOptions {
    int thread_count = 0;             ///< size of the backend's host thread pool
    bool is_batch_invariant = false;  ///< disables cuBLASLt, whose results depend on the batch size
    LogSink log = discard_log;
};

/// Throws Error with the reason if no GPU is usable.
std::unique_ptr<Backend> create_gpu_backend(const GpuOptions& options);

/// Detects a faulty GPU, driver or compiler: throws Error naming the first operation on which the backends differ.
void run_self_test(Backend& backend, Backend& reference);

}  // namespace runnel
