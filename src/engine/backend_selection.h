#pragma once

#include <memory>
#include <vector>

#include "base/error.h"
#include "engine/engine_options.h"
#include "ops/backend.h"

namespace runnel {

struct MemoryFootprint {
    std::vector<Matrix> matrices;  ///< only the shapes and types are used
    int64_t other_bytes = 0;
    bool has_adapters = false;
};

class ModelTooLarge : public Error {
public:
    using Error::Error;
};

/// Returns the GPU backend if options.gpu allows it, it supports the networks and its self-test passes; otherwise logs
/// the reason and returns the CPU backend. If `footprint` does not fit, throws with the required and available sizes:
/// ModelTooLarge for the CPU, Error for GpuPolicy::Always.
std::unique_ptr<Backend> select_backend(const EngineOptions& options, const MemoryFootprint& footprint);

}  // namespace runnel
