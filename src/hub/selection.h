#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "hub/hub.h"

namespace runnel::hub {

/// The files of a repository that a ModelSpec selects. Paths are relative to the repository.
struct Selection {
    std::string model;  ///< empty for a safetensors directory
    std::string mmproj;
    std::string quantization_type;
    std::vector<std::string> files;  ///< all files to fetch
    std::string hint;                ///< suggests a file that the user may prefer

    bool has_file(const std::string& path) const { return std::ranges::contains(files, path); }
};

enum class GgufRole : uint8_t { Model, Mmproj, Drafter, Other };

/// The information in a GGUF file name. Shards other than the first have the role Other.
struct GgufFileName {
    GgufRole role = GgufRole::Other;
    std::string stem;   ///< without the shard suffix
    std::string quant;  ///< such as Q4_0 or QAD-Q4_0; empty if the name has none
};
GgufFileName parse_gguf_file_name(const std::string& file_name);

/// Returns the file name in `mmprojs` that select_files would choose for `model`. `mmprojs` must not be empty.
std::string match_mmproj(const std::string& model, const std::vector<std::string>& mmprojs);

/// Returns the text of a small file in the repository.
using TextReader = std::function<std::string(const std::string& path)>;
constexpr size_t max_text_bytes = 128 << 20;

/// Selects the files for `spec` from `paths`. Throws Error, listing any alternative types, if none matches.
Selection select_files(const ModelSpec& spec, std::vector<std::string> paths, const TextReader& read_text);

/// Calls select_files on the `paths` of a cached snapshot, reading text files from `snapshot`.
Selection select_in_snapshot(const ModelSpec& spec, const std::filesystem::path& snapshot,
                             std::vector<std::string> paths);

ModelPaths resolve_paths(const Selection& selection, const std::filesystem::path& snapshot);

}  // namespace runnel::hub
