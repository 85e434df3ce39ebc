#include "engine/sequence.h"

#include "base/digest.h"

namespace runnel {

Sequence::Sequence(Generation generation)
    : request(std::move(generation.request)),
      listener(std::move(generation.listener)),
      tokens(std::move(request.prompt)),
      image_embeddings(request.images.size()),
      scored_range(request.prompt_logprobs ? PositionRange{0, size() - 1} : request.logits_range),
      counts{.prompt_tokens = size()} {
    if (request.prompt_logprobs) scores.push_back({tokens.front()});
}

int Sequence::count_schedulable_tokens() const {
    int end = slot.needs_checkpoint ? slot.cached_token_count : size();
    if (!request.prompt_logprobs && !scored_range.empty()) end = std::min(end, scored_range.first + max_logit_rows);
    for (size_t i = 0; i < request.images.size(); ++i) {
        if (needs_embeddings(i)) end = std::min(end, request.images[i].position);
    }
    return std::max(end - slot.computed_token_count, 0);
}

void Sequence::build_cache_keys() {
    if (!cache_keys.empty()) return;
    cache_keys.resize(tokens.size());
    for (size_t i = 0; i < tokens.size(); ++i) cache_keys[i].token = tokens[i];
    for (const MultimodalInput& image : request.images) {
        for (int i = image.position; i < image.get_end(); ++i) cache_keys[i].digest = image.tile->digest;
    }
    Sha256& digest = cache_keys[0].digest;
    const auto scale_bytes = std::as_bytes(std::span(request.adapter_scales));
    digest = Hasher().add(digest, scale_bytes, request.cache_scope, private_cache_id).finish();
}

void Sequence::update_status() {
    const bool is_decoding = counts.generated_tokens > 0 && count_uncomputed_tokens() == 1 &&
                             slot.computed_token_count >= slot.cached_token_count;
    if (status != Status::Finished) status = is_decoding ? Status::Decoding : Status::Prefilling;
}

}  // namespace runnel
