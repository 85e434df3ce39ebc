#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/tensor.h"

namespace runnel {

/// The model families whose Hugging Face tensor names can be mapped to GGUF. The values are bit flags.
enum class ModelFamily { Lfm2 = 1, Lfm2Moe = 2, Llama = 4, Drafter = 8, Lfm2Tower = 16, Lfm3 = 32, Lfm3Tower = 64 };

/// Returns true for the text models with convolution layers.
constexpr bool is_lfm(ModelFamily family) {
    return family == ModelFamily::Lfm2 || family == ModelFamily::Lfm2Moe || family == ModelFamily::Lfm3;
}

/// Strips the wrapper prefixes, such as "model.", that vary between classes, versions and trainers.
std::string normalize_hf_name(std::string_view full_name);

/// Returns true if the normalized `name` belongs to the vision tower or its projector.
bool is_vision_tensor_name(std::string_view name);

/// Returns the GGUF name for the normalized `name`, or nullopt if `family` has no such tensor.
std::optional<std::string> to_gguf_name(std::string_view name, ModelFamily family);

/// The model parameters that to_gguf_tensors needs.
struct ModelLayout {
    ModelFamily family = ModelFamily::Lfm2;
    int64_t layer_count = 0;
    int64_t expert_count = 0;
    int64_t permuted_head_size = 0;  ///< if nonzero, Q and K are permuted to `rope_layout` within heads of this size
    RopeLayout rope_layout = RopeLayout::Neox;
    int64_t patch_size = 0;
};

/// Converts `weights`, keyed by normalized name, to GGUF names, shapes and element order, sorted by layer. Throws Error
/// for an unexpected tensor, since dropping it would silently change the model.
std::vector<Tensor> to_gguf_tensors(const std::map<std::string, Tensor>& weights, const ModelLayout& layout);

/// Returns true for the tensors that GGUF stores in F32: vectors, convolution kernels, routers and position embeddings.
bool is_kept_in_f32(const Tensor& tensor);

/// Returns an F32 zero vector, for a bias that GGUF loaders require but the checkpoint does not have.
Tensor make_zero_vector(std::string name, int64_t size);

}  // namespace runnel
