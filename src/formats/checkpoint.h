#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "formats/metadata.h"
#include "formats/tensor.h"

namespace runnel {

/// A model's metadata and tensors in GGUF conventions. A Hugging Face directory is presented as the GGUF file that
/// converting it produces, with the same keys, names, shapes and permutations.
struct Checkpoint {
    std::filesystem::path path;
    Metadata metadata;
    std::vector<Tensor> tensors;
    std::vector<std::filesystem::path> files;  ///< the files that contain the tensors

    /// Returns the tensor with this full `name`, such as "blk.0.ffn_up.weight", or null if there is none.
    const Tensor* find_tensor(std::string_view name) const;
};

/// Opens a GGUF file (any shard of a split model), or the text model or drafter in a Hugging Face directory.
Checkpoint open_checkpoint(const std::filesystem::path& path);

/// Opens the vision tower and projector of a Hugging Face directory in mmproj form; nullopt for a text-only model.
std::optional<Checkpoint> open_hf_vision_checkpoint(const std::filesystem::path& directory);

}  // namespace runnel
