#include "hub/preflight.h"

#include <cstring>

#include "formats/hf_config.h"
#include "formats/hf_retrieval.h"
#include "formats/safetensors.h"

namespace runnel::hub {
namespace {

/// Returns an empty node if the header is unavailable; the download or the loader then reports the cause.
JsonNode fetch_safetensors_header(const RemoteFile& file, Remote& remote) {
    uint64_t header_size = 0;
    try {
        std::string prefix = remote.read_prefix(file, sizeof header_size);
        if (prefix.size() < sizeof header_size) return {};
        std::memcpy(&header_size, prefix.data(), sizeof header_size);
        if (header_size > max_safetensors_header_bytes) return {};
        prefix = remote.read_prefix(file, sizeof header_size + header_size);
        return JsonNode::parse(prefix.erase(0, sizeof header_size), file.path);
    } catch (const NetworkError&) {
        return {};
    }
}

}  // namespace

void reject_unsupported_model(const Selection& selection, Remote& remote, const TextReader& read_text) {
    const JsonNode config = JsonNode::parse(read_text("config.json"), "config.json");
    if (has_architecture(config)) {
        read_architecture(config);
        const std::string modules = "modules.json";
        read_modules(selection.has_file(modules) ? JsonNode::parse(read_text(modules), modules) : JsonNode(), config);
    }
    if (!has_quantization_config(config)) return;
    for (const std::string& path : selection.files) {
        if (path.ends_with(".safetensors"))
            reject_quantized_tensors(fetch_safetensors_header(remote.get_file(path), remote));
    }
}

}  // namespace runnel::hub
