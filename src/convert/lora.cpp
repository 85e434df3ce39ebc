#include "convert/lora.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "formats/peft.h"

namespace runnel {
namespace {

void check_lora_shapes(const Tensor& base, const LoraModule& lora) {
    if (base.shape.size() != 2)
        throw_error("the adapter changes {}, but only linear layers and embeddings can be merged", base.name);
    const int64_t rank = lora.lora_a.count_rows();
    if (lora.lora_a.count_columns() != base.count_columns() ||
        lora.lora_b.shape != std::vector{rank, base.count_rows()} ||
        (lora.magnitude && lora.magnitude->shape != std::vector{base.count_rows()})) {
        throw_error("the adapter is for another model: it makes {} {} x {} with rank {}, but that tensor is {} x {}",
                    base.name, lora.lora_b.count_rows(), lora.lora_a.count_columns(), rank, base.count_rows(),
                    base.count_columns());
    }
}

void add_scaled(std::span<float> row, float factor, const float* other) {
    for (size_t i = 0; i < row.size(); ++i) row[i] += factor * other[i];
}

void scale_to_norm(std::span<float> row, float norm) {
    const double sum_squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    const auto factor = static_cast<float>(norm / std::sqrt(sum_squares));
    for (float& value : row) value *= factor;
}

Tensor make_merged_tensor(const Tensor& base, const LoraModule& lora) {
    auto read_rows = [base, lora](int64_t first_row, int64_t row_count, std::byte* out) {
        const size_t column_count = base.count_columns();
        const int64_t rank = lora.lora_a.count_rows();
        const std::vector<float> lora_a = lora.lora_a.to_floats();
        const std::vector<float> lora_b = slice_rows(lora.lora_b, first_row, row_count).to_floats();
        const std::vector<float> magnitudes = lora.magnitude ? lora.magnitude->to_floats() : std::vector<float>();
        std::vector<float> rows = slice_rows(base, first_row, row_count).to_floats();
        for (int64_t r = 0; r < row_count; ++r) {
            const std::span<float> row(&rows[r * column_count], column_count);
            for (int64_t k = 0; k < rank; ++k)
                add_scaled(row, lora.scale * lora_b[r * rank + k], &lora_a[k * column_count]);
            if (lora.magnitude) scale_to_norm(row, magnitudes[first_row + r]);
        }
        std::memcpy(out, rows.data(), rows.size() * sizeof(float));
    };
    return {base.name, BlockType::F32, base.shape, std::move(read_rows)};
}

}  // namespace

void merge_lora(HfDirectory& model, const std::filesystem::path& adapter) {
    PeftAdapter peft = read_peft_adapter(adapter);

    const std::string embedding = "embed_tokens.weight";
    const std::string head = "lm_head.weight";
    const bool is_tied = model.weights.contains(embedding) && !model.weights.contains(head);
    const auto get_weight = [&](const std::string& name) -> Tensor& {
        if (!model.weights.contains(name))
            throw_error("the adapter is for another model: {} has no tensor {}", model.path.string(), name);
        return model.weights.at(name);
    };
    for (const auto& [name, tensor] : peft.base_layers) get_weight(is_tied && name == head ? embedding : name) = tensor;

    // An adapter that changes only the embedding or only the head unties them, unless it sets ensure_weight_tying.
    if (is_tied && peft.has_update(embedding) && peft.config["ensure_weight_tying"].value_or(false)) {
        peft.lora_modules.erase(head);
        peft.trained_weights.erase(head);
    } else if (is_tied && (peft.has_update(embedding) || peft.has_update(head))) {
        model.weights.emplace(head, get_weight(embedding));
    }
    for (const auto& [name, tensor] : peft.trained_weights) get_weight(name) = tensor;
    for (const auto& [name, lora] : peft.lora_modules) {
        Tensor& base = get_weight(name);
        check_lora_shapes(base, lora);
        base = make_merged_tensor(base, lora);
    }
    model.files.push_back(peft.weight_file);
    model.search_path.insert(model.search_path.begin(), adapter);
}

}  // namespace runnel
