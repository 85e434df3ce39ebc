#include "models/model_check.h"

#include <algorithm>

#include "models/drafter_weights.h"
#include "models/vision_weights.h"
#include "ops/cpu/cpu_backend.h"

namespace runnel {
namespace {

ModelSummary summarize_model(const DecoderWeights& model) {
    ModelSummary summary{.kind = ModelKind::Text,
                         .layer_count = model.get_layer_count(),
                         .hidden_size = model.get_hidden_size(),
                         .vocabulary_size = model.get_vocab_size(),
                         .trained_context_length = model.trained_context_length,
                         .needs_bos = model.needs_bos,
                         .text_kind = model.kind,
                         .retrieval = model.retrieval};
    for (const Layer& layer : model.layers) {
        summary.attention_layer_count += layer.get_attention() != nullptr ? 1 : 0;
        if (!layer.router) continue;
        summary.expert_count = layer.router->gate.row_count;
        summary.active_expert_count = layer.router->top_k;
    }
    return summary;
}

ModelSummary summarize_model(const VisionWeights& tower) {
    return {.kind = ModelKind::Vision,
            .layer_count = static_cast<int>(tower.layers.size()),
            .attention_layer_count = static_cast<int>(std::ranges::count_if(tower.layers, &Layer::get_attention)),
            .hidden_size = tower.hidden_size,
            .output_size = tower.get_output_size()};
}

ModelSummary summarize_model(const DrafterWeights& drafter) {
    return {.kind = ModelKind::Drafter,
            .layer_count = static_cast<int>(drafter.layers.size()),
            .attention_layer_count = static_cast<int>(drafter.layers.size()),
            .hidden_size = drafter.get_hidden_size(),
            .vocabulary_size = drafter.vocab_size};
}

}  // namespace

ModelSummary check_model(const Checkpoint& checkpoint) {
    const bool is_drafter = checkpoint.metadata.get<std::string>("general.architecture") == "dflash";
    WeightLoader loader(checkpoint, nullptr, is_drafter ? drafter_quantization : WeightLoader::QuantizationOptions());
    CacheLayout cache;
    ModelSummary summary = loader.get_architecture() == "clip" ? summarize_model(load_vision_weights(loader))
                           : is_drafter                        ? summarize_model(load_drafter(loader, cache))
                                                               : summarize_model(load_decoder(loader, cache));
    summary.parameter_count = loader.get_parameter_count();
    summary.weight_bytes = loader.get_vector_bytes();
    for (const Matrix& matrix : loader.get_matrices())
        summary.weight_bytes += CpuBackend::compute_max_packed_bytes(matrix);
    summary.kv_bytes_per_token = static_cast<int64_t>(cache.kv.get_page_bytes() / tokens_per_page);
    return summary;
}

void check_drafter_pair(const Checkpoint& drafter, const Checkpoint& target) {
    WeightLoader drafter_loader(drafter, nullptr, {});
    WeightLoader target_loader(target, nullptr, {});
    CacheLayout cache;
    check_drafter_compatibility(load_drafter(drafter_loader, cache), load_decoder(target_loader, cache));
}

}  // namespace runnel
