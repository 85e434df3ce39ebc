#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace runnel::hub {

struct CachedModel {
    std::string name;            ///< OWNER/NAME[:QUANT], as accepted by parse_model_spec
    std::filesystem::path path;  ///< see ModelPaths::path
    int64_t size_bytes = 0;      ///< total of all files, including the mmproj
    bool has_mmproj = false;
    bool is_drafter = false;
};

/// Returns the complete cached models, sorted by name, each from its newest snapshot. Does not open weight files.
std::vector<CachedModel> list_cached_models(const std::filesystem::path& root);

}  // namespace runnel::hub
