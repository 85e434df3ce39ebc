#include "formats/checkpoint.h"

#include "formats/gguf.h"
#include "formats/hf_directory.h"

namespace runnel {

const Tensor* Checkpoint::find_tensor(std::string_view name) const {
    for (const Tensor& tensor : tensors) {
        if (tensor.name == name) return &tensor;
    }
    return nullptr;
}

Checkpoint open_checkpoint(const std::filesystem::path& path) {
    std::error_code ignored_error;
    return is_directory(path, ignored_error) ? make_text_checkpoint(read_hf_directory(path)) : read_gguf(path);
}

std::optional<Checkpoint> open_hf_vision_checkpoint(const std::filesystem::path& directory) {
    return make_vision_checkpoint(read_hf_directory(directory));
}

}  // namespace runnel
