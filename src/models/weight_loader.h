#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint.h"
#include "ops/backend.h"

namespace runnel {

/// Throws Error if `key` is outside [min_value, max_value], or is missing and has no `default_value`.
int read_bounded_int(const Metadata& metadata, std::string_view key, int min_value, int max_value,
                     std::optional<int> default_value);

/// Reads and validates a model's hyperparameters and tensors. With a null `backend` it loads no matrices, so the same
/// loading code can validate a model and compute its size.
class WeightLoader {
public:
    using Shape = std::initializer_list<int64_t>;

    /// Matrices wider than `target_type` are converted to it; already quantized ones only if `allows_requantization`.
    struct QuantizationOptions {
        std::optional<BlockType> target_type;
        bool allows_requantization = false;
    };

    /// As in llama.cpp, a Head tensor is quantized to at least 6 bits.
    enum class TensorRole { Body, Head };

    /// Matrices whose names do not start with `load_prefix` are validated but not loaded.
    WeightLoader(const Checkpoint& checkpoint, Backend* backend, QuantizationOptions quantization,
                 std::string load_prefix = "");

    const Metadata& get_metadata() const { return checkpoint_.metadata; }
    const std::string& get_architecture() const { return architecture_; }
    std::string make_key(std::string_view name) const { return architecture_ + "." + std::string(name); }
    // These three read the metadata key make_key(name).
    template <typename Value>
    std::optional<Value> find_value(std::string_view name) const {
        return get_metadata().find<Value>(make_key(name));
    }
    int read_int(std::string_view name, int min_value, int max_value, std::optional<int> default_value = {}) const {
        return read_bounded_int(get_metadata(), make_key(name), min_value, max_value, default_value);
    }
    float read_positive_float(std::string_view name, std::optional<float> default_value = {}) const;
    /// Throws Error if make_key() of any of `names` is present with a value other than 0, false or "none".
    void reject_keys(std::initializer_list<std::string_view> names) const;

    bool has_tensor(std::string_view name) const { return checkpoint_.find_tensor(name) != nullptr; }
    /// Returns one dimension of a tensor. Use this for sizes that the metadata omits or states incorrectly.
    int get_dimension(std::string_view name, size_t axis) const;

    /// Throws Error unless the tensor has `shape`, ignoring trailing dimensions of 1.
    const Tensor& get_tensor(std::string_view name, Shape shape);
    std::vector<float> read_floats(std::string_view name, Shape shape);
    std::span<const float> load_vector(std::string_view name, Shape shape) {
        return upload_constant(read_floats(name, shape));
    }
    Matrix load_matrix(std::string_view name, Shape shape) {
        return load_tensor(apply_quantization(get_tensor(name, shape)));
    }
    Tensor apply_quantization(const Tensor& tensor, TensorRole role = TensorRole::Body) const;
    Matrix load_tensor(const Tensor& tensor, std::span<const float> bias = {});
    template <typename Value>
    std::span<const Value> upload_constant(const std::vector<Value>& values) {
        return backend_ != nullptr ? backend_->upload_constant(values) : std::span<const Value>();
    }

    /// Throws Error if the file has a tensor that was never requested and matches none of `ignored_prefixes`.
    void reject_unused_tensors(std::initializer_list<std::string_view> ignored_prefixes = {}) const;

    int64_t get_parameter_count() const { return parameter_count_; }
    /// Returns the size of the weights in their file formats, before packing.
    int64_t get_total_bytes() const { return matrix_bytes_ + vector_bytes_; }
    int64_t get_vector_bytes() const { return vector_bytes_; }
    const std::vector<Matrix>& get_matrices() const { return matrices_; }
    /// `matrix` must have been loaded by this loader.
    const std::string& get_tensor_name(const Matrix& matrix) const { return tensor_names_.at(matrix.data); }

private:
    const Tensor& require_tensor(std::string_view name) const;

    const Checkpoint& checkpoint_;
    Backend* backend_;
    QuantizationOptions quantization_;
    std::string load_prefix_;
    std::string architecture_;
    std::set<const Tensor*> used_tensors_;
    std::vector<Matrix> matrices_;
    std::map<const std::byte*, std::string> tensor_names_;
    int64_t parameter_count_ = 0;
    int64_t matrix_bytes_ = 0;
    int64_t vector_bytes_ = 0;
};

/// A drafter cannot change the output, and 4-bit quantization barely lowers its acceptance rate.
constexpr WeightLoader::QuantizationOptions drafter_quantization{BlockType::Q4_0, true};

/// The limit on hidden, vocabulary and expert sizes, so that the product with a head or row count fits in an int.
constexpr int max_dimension = 1 << 20;

}  // namespace runnel
