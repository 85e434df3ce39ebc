#include "models/weight_loader.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/format.h"
#include "formats/finite.h"

namespace runnel {
namespace {

std::vector<int64_t> strip_trailing_ones(std::vector<int64_t> shape) {
    while (shape.size() > 1 && shape.back() == 1) shape.pop_back();
    return shape;
}

}  // namespace

WeightLoader::WeightLoader(const Checkpoint& checkpoint, Backend* backend, QuantizationOptions quantization,
                           std::string load_prefix)
    : checkpoint_(checkpoint),
      backend_(backend),
      quantization_(quantization),
      load_prefix_(std::move(load_prefix)),
      architecture_(checkpoint.metadata.get<std::string>("general.architecture")) {
    for (const MetadataEntry& entry : get_metadata().get_entries()) {
        if (entry.key.starts_with("prism.hadamard."))
            throw_error("the file has the key {}, and Hadamard-transformed weights are not supported", entry.key);
    }
}

int read_bounded_int(const Metadata& metadata, std::string_view key, int min_value, int max_value,
                     std::optional<int> default_value) {
    if (default_value && !metadata.contains(key)) return *default_value;
    const auto value = metadata.get<int64_t>(key);
    if (value < min_value || value > max_value)
        throw_error("{} is {}; expected {} to {}", key, value, min_value, max_value);
    return static_cast<int>(value);
}

float WeightLoader::read_positive_float(std::string_view name, std::optional<float> default_value) const {
    if (default_value && !get_metadata().contains(make_key(name))) return *default_value;
    const auto value = static_cast<float>(get_metadata().get<double>(make_key(name)));
    if (!(value > 0) || !std::isfinite(value))
        throw_error("{} is {}; expected a positive number", make_key(name), format_float(value));
    return value;
}

void WeightLoader::reject_keys(std::initializer_list<std::string_view> names) const {
    for (const MetadataEntry& entry : get_metadata().get_entries()) {
        if (std::ranges::none_of(names, [&](std::string_view name) { return entry.key == make_key(name); })) continue;
        const bool is_zero = std::ranges::all_of(entry.bytes, [](char byte) { return byte == 0; });
        const bool is_none = entry.type == ValueType::String && get_metadata().get<std::string>(entry.key) == "none";
        if (!is_zero && !is_none)
            throw_error("{} is {}, which Runnel does not support", entry.key, format_value(entry));
    }
}

const Tensor& WeightLoader::require_tensor(std::string_view name) const {
    const Tensor* const tensor = checkpoint_.find_tensor(name);
    if (tensor == nullptr) throw_error("tensor {} is missing", name);
    return *tensor;
}

int WeightLoader::get_dimension(std::string_view name, size_t axis) const {
    const std::vector<int64_t>& shape = require_tensor(name).shape;
    const int64_t size = axis < shape.size() ? shape[axis] : 1;
    if (size < 1 || size > max_dimension)
        throw_error("tensor {} has shape {}; expected dimensions from 1 to {}", name, shape, max_dimension);
    return static_cast<int>(size);
}

const Tensor& WeightLoader::get_tensor(std::string_view name, Shape shape) {
    const Tensor& found = require_tensor(name);
    if (strip_trailing_ones(found.shape) != strip_trailing_ones(shape))
        throw_error("tensor {} has shape {}; expected {}", name, found.shape, std::vector(shape));
    if (used_tensors_.insert(&found).second) parameter_count_ += found.count_rows() * found.count_columns();
    return found;
}

std::vector<float> WeightLoader::read_floats(std::string_view name, Shape shape) {
    const Tensor& found = get_tensor(name, shape);
    std::vector<float> values = found.to_floats();
    check_finite(found, 0, values);
    vector_bytes_ += static_cast<int64_t>(values.size() * sizeof(float));
    return values;
}

Tensor WeightLoader::apply_quantization(const Tensor& tensor, TensorRole role) const {
    const auto is_block_aligned = [&](BlockType type) {
        return tensor.count_columns() % get_block_info(type).block_size == 0;
    };
    if (!quantization_.target_type || !is_block_aligned(*quantization_.target_type)) return tensor;
    if (get_block_info(tensor.type).block_size > 1 && !quantization_.allows_requantization) return tensor;
    BlockType type = *quantization_.target_type;
    if (role == TensorRole::Head && type != BlockType::Q8_0)
        type = is_block_aligned(BlockType::Q6_K) ? BlockType::Q6_K : BlockType::Q8_0;
    if (get_stored_size(type, tensor.count_columns()) >= tensor.get_row_bytes()) return tensor;
    return convert_type(add_finite_check(tensor), type);
}

Matrix WeightLoader::load_tensor(const Tensor& tensor, std::span<const float> bias) {
    matrix_bytes_ += tensor.count_rows() * static_cast<int64_t>(tensor.get_row_bytes());
    if (backend_ == nullptr || !tensor.name.starts_with(load_prefix_))
        return matrices_.emplace_back(Backend::describe_matrix(tensor));
    const Matrix& matrix = matrices_.emplace_back(backend_->load_matrix(add_finite_check(tensor), bias));
    tensor_names_.emplace(matrix.data, tensor.name);
    return matrix;
}

void WeightLoader::reject_unused_tensors(std::initializer_list<std::string_view> ignored_prefixes) const {
    for (const Tensor& tensor : checkpoint_.tensors) {
        const auto matches_prefix = [&](std::string_view prefix) { return tensor.name.starts_with(prefix); };
        if (used_tensors_.contains(&tensor) || std::ranges::any_of(ignored_prefixes, matches_prefix)) continue;
        throw_error("unexpected tensor {} for architecture {}", tensor.name, architecture_);
    }
}

}  // namespace runnel
