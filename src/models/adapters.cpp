#include "models/adapters.h"

#include <format>
#include <map>

#include "base/error.h"
#include "base/half.h"

namespace runnel {
namespace {

struct AdaptableMatrix {
    Matrix* matrix = nullptr;
    int rope_head_size = 0;  ///< nonzero only for the text model's query and key matrices
};

/// Maps tensor names to matrices.
using MatrixMap = std::map<std::string, AdaptableMatrix>;

void add_layer_matrices(std::span<Layer> layers, bool is_tower, MatrixMap& matrices) {
    for (size_t i = 0; i < layers.size(); ++i) {
        const auto add_matrix = [&](const char* name, Matrix& matrix, int rope_head_size = 0) {
            matrices[std::format("{}blk.{}.{}.weight", is_tower ? "v." : "", i, name)] = {&matrix, rope_head_size};
        };
        Layer& layer = layers[i];
        if (auto* const convolution = std::get_if<Convolution>(&layer.mixer)) {
            add_matrix(is_tower ? "conv2d_in_proj" : "shortconv.in_proj", convolution->gated.input);
            add_matrix(is_tower ? "conv2d_out_proj" : "shortconv.out_proj", convolution->output);
        } else {
            auto& attention = std::get<Attention>(layer.mixer);
            const int rope_head_size = 2 * static_cast<int>(attention.rope_frequencies.size());
            add_matrix("attn_q", attention.query, rope_head_size);
            add_matrix("attn_k", attention.key, rope_head_size);
            add_matrix("attn_v", attention.value);
            add_matrix(is_tower ? "attn_out" : "attn_output", attention.output);
            if (attention.gate) add_matrix("attn_gate", *attention.gate);
        }
        if (layer.router) {
            add_matrix("ffn_gate_inp", layer.router->gate);
        } else {
            if (layer.feed_forward.gate) add_matrix("ffn_gate", *layer.feed_forward.gate);
            add_matrix("ffn_up", layer.feed_forward.up);
            add_matrix("ffn_down", layer.feed_forward.down);
        }
    }
}

/// A head that is tied to the embedding has its own LoRA weights, as in PEFT.
MatrixMap list_adaptable_matrices(DecoderWeights& model) {
    MatrixMap matrices{{"token_embd.weight", {&model.embedding}}, {"output.weight", {&model.head}}};
    add_layer_matrices(model.layers, /*is_tower=*/false, matrices);
    return matrices;
}

void add_tower_matrices(VisionWeights& tower, MatrixMap& matrices) {
    const bool is_lfm3 = tower.position_embeddings.empty();
    matrices["v.patch_embd.weight"] = {&tower.patch_embedding};
    matrices[is_lfm3 ? "mm.0.weight" : "mm.1.weight"] = {&tower.projector.up};
    matrices["mm.2.weight"] = {&tower.projector.down};
    add_layer_matrices(tower.layers, /*is_tower=*/true, matrices);
}

/// An LFM2-VL tower with vision_feature_layer -2 is loaded without its last layer, whose output is unused.
bool is_in_omitted_layer(const std::string& name, const VisionWeights& tower) {
    return !tower.position_embeddings.empty() && name.starts_with(std::format("v.blk.{}.", tower.layers.size()));
}

void check_lora_shapes(const std::string& name, const LoraTensors& pair, int64_t input_size, int64_t output_size) {
    constexpr int64_t max_rank = 4096;
    const int64_t rank = pair.lora_a.count_rows();
    if (pair.lora_a.shape != std::vector{input_size, rank} || pair.lora_b.shape != std::vector{rank, output_size}) {
        throw_error(
            "the adapter is for another model: {} has {} inputs and {} outputs, but tensors {} and {} have shapes {} "
            "and {}",
            name, input_size, output_size, pair.lora_a.name, pair.lora_b.name, format_shape(pair.lora_a.shape),
            format_shape(pair.lora_b.shape));
    }
    if (rank > max_rank) throw_error("tensor {} has rank {}; expected at most {}", pair.lora_a.name, rank, max_rank);
    for (const Tensor* tensor : {&pair.lora_a, &pair.lora_b}) Backend::describe_matrix(*tensor);  // rejects integers
}

}  // namespace

bool is_tower_tensor(std::string_view name) {
    return name.starts_with("v.") || name.starts_with("mm.");
}

int64_t attach_adapter(const AdapterFile& adapter, int adapter_index, DecoderWeights& model, VisionWeights* tower,
                       Backend* backend) {
    MatrixMap matrices = list_adaptable_matrices(model);
    if (tower != nullptr) add_tower_matrices(*tower, matrices);
    int64_t value_count = 0;
    for (const auto& [name, pair] : adapter.pairs) {
        if (is_tower_tensor(name)) {
            if (tower == nullptr) {
                throw_error("tensor {} is for the vision tower, and none is loaded; pass --mmproj or --no-mmproj",
                            pair.lora_a.name);
            }
            if (is_in_omitted_layer(name, *tower)) continue;
            tower->has_adapters = true;
        }
        if (!matrices.contains(name))
            throw_error("the adapter is for another model: tensor {} targets {}, which is not an adaptable matrix",
                        pair.lora_a.name, name);
        const auto [matrix, head_size] = matrices.at(name);
        const bool is_embedding = matrix == &model.embedding;
        check_lora_shapes(name, pair, is_embedding ? matrix->row_count : matrix->column_count,
                          is_embedding ? matrix->column_count : matrix->row_count);
        value_count += pair.lora_a.count_rows() * (matrix->row_count + matrix->column_count);
        if (backend == nullptr) continue;

        const bool is_interleaved = head_size > 0 && adapter.rope_layout == RopeLayout::Interleaved;
        const Tensor lora_b = is_interleaved ? permute_for_rope(pair.lora_b, head_size, RopeLayout::Neox) : pair.lora_b;
        std::vector<LoraWeights> loras(matrix->loras.begin(), matrix->loras.end());
        loras.emplace_back(backend->load_lora(pair.lora_a, lora_b, pair.scale)).adapter_index = adapter_index;
        matrix->loras = backend->upload_constant(loras);
    }
    return value_count * static_cast<int64_t>(sizeof(Half));
}

}  // namespace runnel
