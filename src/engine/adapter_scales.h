#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "engine/engine_options.h"

namespace runnel {

/// The default scale of each LoRA adapter, for requests that specify no scales. Thread-safe.
class AdapterScales {
public:
    explicit AdapterScales(std::span<const AdapterConfig> adapters);

    std::vector<float> get_defaults() const;
    /// Throws Error unless `scales` has one entry per adapter.
    void set_defaults(const std::vector<float>& scales);

    /// Returns `scales`, or `defaults` if `scales` is empty; empty if all are 0. Throws Error on a wrong count.
    std::vector<float> resolve_scales(std::vector<float> scales, const std::vector<float>& defaults) const;

private:
    void check_count(const std::vector<float>& scales) const;

    size_t adapter_count_;
    mutable std::mutex mutex_;
    std::vector<float> scales_;
};

}  // namespace runnel
