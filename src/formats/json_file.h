#pragma once

#include "base/file.h"
#include "base/json_node.h"
#include "formats/file_checks.h"

namespace runnel {

inline JsonNode read_json_file(const std::filesystem::path& path, const JsonNode::StreamHandlers& handlers = {}) {
    constexpr size_t max_bytes = 128 << 20;  // the largest LFM tokenizer.json is 18 MB
    reject_failed_download(InputFile(path), "a JSON file");
    return JsonNode::parse(read_text_file(path, max_bytes), path.string(), handlers);
}

inline JsonNode read_json_file_if_present(const std::filesystem::path& path) {
    return is_present(path) ? read_json_file(path) : JsonNode::parse("{}", path.string());
}

}  // namespace runnel
