#include "engine/image_encoder.h"

#include <ranges>

namespace runnel {

ImageEncoder::EncoderKey ImageEncoder::get_tile_key(const EncoderRequest& input) const {
    const GenerationRequest& request = *input.request;
    return {request.cache_scope, request.images[input.image_index].tile->digest,
            tower_->has_adapters() ? request.adapter_scales : std::vector<float>()};
}

std::vector<EncoderResult> ImageEncoder::encode_tiles(std::span<const EncoderRequest> requests) {
    constexpr double time_slice_seconds = 0.125;
    const auto needs_tile = [this](const EncoderRequest& input) { return get_tile_key(input) == tile_key_; };
    if (task_ && std::ranges::none_of(requests, needs_tile)) task_.reset();
    std::vector<EncoderResult> results(requests.size());
    for (const auto& [input, result] : std::views::zip(requests, results)) {
        if (input.request->cache_prompt) result.embeddings = encoder_cache_.find(get_tile_key(input)).value_or(nullptr);
        if (result.embeddings || task_) continue;
        const auto& tile = input.request->images[input.image_index].tile;
        tile_key_ = get_tile_key(input);
        task_ = runner_.add_task(tower_->encode_tile(tile, std::get<std::vector<float>>(tile_key_), tile_embeddings_));
    }
    runner_.run_time_slice(time_slice_seconds);
    if (!task_ || !task_->is_finished()) return results;
    EncoderResult tile_result{.failure = std::exchange(task_, nullptr)->get_failure()};
    if (!tile_result.failure) {
        tile_result.embeddings = std::make_shared<const OwnedRows>(std::move(tile_embeddings_));
        ++encoded_tile_count_;
    }
    for (const auto& [input, result] : std::views::zip(requests, results)) {
        if (result.embeddings || !needs_tile(input)) continue;
        result = tile_result;
        if (result.embeddings && input.request->cache_prompt)
            encoder_cache_.insert(tile_key_, result.embeddings, result.embeddings->buffer.size());
    }
    return results;
}

}  // namespace runnel
