#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json_node.h"
#include "formats/checkpoint.h"
#include "formats/hf_config.h"
#include "formats/hf_retrieval.h"

namespace runnel {

/// A Hugging Face model directory before translation to GGUF conventions. Merging an adapter replaces `weights`.
struct HfDirectory : HfArchitecture {
    std::filesystem::path path;
    JsonNode config;
    HfModules modules;
    std::map<std::string, Tensor> weights;  ///< keyed by normalize_hf_name
    std::vector<std::filesystem::path> files;
    /// Directories searched in order for tokenizer, template and sampling files. The last is `path`.
    std::vector<std::filesystem::path> search_path;

    /// Returns the first file called `name` on search_path, or path / name if there is none.
    std::filesystem::path resolve_file(std::string_view name) const;
    JsonNode get_text_config() const { return select_text_config(config, has_vision); }
    /// Returns the directory name, or the repository name if the directory is in the download cache.
    std::string get_model_name() const;
};

/// Reads config.json and the weight file headers. Throws Error if the architecture or format is unsupported.
HfDirectory read_hf_directory(const std::filesystem::path& path);

/// Adds the `general.sampling.*` keys for the settings in generation_config.json.
void add_sampling_keys(const HfDirectory& directory, Metadata& metadata);

Checkpoint make_text_checkpoint(const HfDirectory& directory);
std::optional<Checkpoint> make_vision_checkpoint(const HfDirectory& directory);

}  // namespace runnel
