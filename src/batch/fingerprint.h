#pragma once

#include <cstdint>

#include "service/service_options.h"

namespace runnel::batch {

/// Identifies everything but the request that determines a result. Result ids store it, so its value for the same files
/// and options must not change.
struct Fingerprint {
    uint32_t model_hash = 0;         ///< covers the full content of the model, the mmproj and the adapters
    uint32_t settings_hash = 0;      ///< covers the options that can change a result
    uint32_t v1_model_checksum = 0;  ///< stored instead of both hashes by result ids of version 1
    ImageOptions images;

    /// Returns settings_hash combined with the content of each file:// image that `request` refers to.
    uint32_t hash_line_settings(std::string_view request) const;
};

/// Reads the model's files in full. Throws Error if they are invalid.
Fingerprint compute_fingerprint(const ServiceOptions& options);

}  // namespace runnel::batch
