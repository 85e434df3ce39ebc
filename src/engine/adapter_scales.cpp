#include "engine/adapter_scales.h"

#include <algorithm>

#include "base/error.h"

namespace runnel {

AdapterScales::AdapterScales(std::span<const AdapterConfig> adapters) : adapter_count_(adapters.size()) {
    for (const AdapterConfig& adapter : adapters) scales_.push_back(adapter.scale);
}

std::vector<float> AdapterScales::get_defaults() const {
    const std::lock_guard lock(mutex_);
    return scales_;
}

void AdapterScales::set_defaults(const std::vector<float>& scales) {
    check_count(scales);
    const std::lock_guard lock(mutex_);
    scales_ = scales;
}

std::vector<float> AdapterScales::resolve_scales(std::vector<float> scales, const std::vector<float>& defaults) const {
    if (scales.empty()) scales = defaults;
    check_count(scales);
    if (std::ranges::all_of(scales, [](float scale) { return scale == 0; })) scales.clear();
    return scales;
}

void AdapterScales::check_count(const std::vector<float>& scales) const {
    if (scales.size() != adapter_count_)
        throw_error("got {} adapter scales; expected one for each of {} adapters", scales.size(), adapter_count_);
}

}  // namespace runnel
