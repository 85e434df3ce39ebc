#pragma once

#include <cstddef>
#include <string>

#include "service/service_options.h"

namespace runnel {

/// The largest file whose base64 encoding fits in a request body.
constexpr size_t max_image_file_bytes = size_t{48} << 20;

/// Returns the image file for a data URL, raw base64 or, if `options` allow it, an http(s) or file URL.
std::string read_image_url(const std::string& url, const ImageOptions& options);

}  // namespace runnel
