#include "ops/backend.h"

#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"

namespace runnel {

Matrix Backend::describe_matrix(const Tensor& tensor) {
    if (tensor.type == BlockType::I32 || tensor.type == BlockType::I64) {
        throw_error("tensor {} has type {}, which is an integer type; expected a float or quantized type", tensor.name,
                    get_block_info(tensor.type).name);
    }
    const int stack_size = tensor.shape.size() > 2 ? static_cast<int>(tensor.shape[2]) : 1;
    // No packed format has NVFP4's float scale per 16 values. F16 represents every NVFP4 value exactly.
    return {.type = tensor.type == BlockType::NVFP4 ? BlockType::F16 : tensor.type,
            .row_count = static_cast<int>(tensor.count_rows() / stack_size),
            .column_count = static_cast<int>(tensor.count_columns()),
            .stack_size = stack_size};
}

Matrix Backend::load_matrix(const Tensor& tensor, std::span<const float> bias) {
    Matrix matrix = describe_matrix(tensor);
    matrix.data = pack_matrix(convert_type(tensor, matrix.type), matrix);
    matrix.bias = reinterpret_cast<const float*>(upload_constant_bytes(std::as_bytes(bias)));
    return matrix;
}

LoraWeights Backend::load_lora(const Tensor& /*lora_a*/, const Tensor& /*lora_b*/, float /*scale*/) {
    throw_error("LoRA adapters are not supported on {}", get_name());
}

const std::byte* Backend::upload_constant_bytes(std::span<const std::byte> bytes) {
    if (bytes.empty()) return nullptr;
    constants_.push_back(Buffer::make_zeroed(get_memory(), round_up(bytes.size(), constant_padding_bytes)));
    get_memory().upload(constants_.back().data(), bytes.data(), bytes.size());
    return constants_.back().data();
}

/// Frequencies and the angles derived from them are rounded to float, as they were in training.
std::vector<float> compute_rope_frequencies(int pair_count, float theta) {
    std::vector<float> frequencies(pair_count);
    for (int j = 0; j < pair_count; ++j)
        frequencies[j] = 1 / std::pow(theta, static_cast<float>(j) / static_cast<float>(pair_count));
    return frequencies;
}

}  // namespace runnel
