// Draft token selection. A full row of Markov bias would cost as much as a layer, so only the top tiles get a bias.

#include <algorithm>
#include <limits>

#include "ops/cpu/cpu_backend.h"

namespace runnel {
namespace {

template <typename Value>
std::span<Value> get_tile_logits(std::span<Value> logits, int output_tile) {
    const size_t first = static_cast<size_t>(output_tile) * output_tile_size;
    return logits.subspan(first, std::min<size_t>(output_tile_size, logits.size() - first));
}

}  // namespace

std::span<const int> CpuBackend::select_top_tiles(std::span<const float> logits, const DraftSelection& selection) {
    if (std::ssize(selection.output_tiles) <= selection.max_biased_tiles) return selection.output_tiles;
    ranked_tiles_.clear();
    for (const int output_tile : selection.output_tiles) {
        float max_logit = -std::numeric_limits<float>::infinity();
        for (const float logit : get_tile_logits(logits, output_tile)) max_logit = std::max(max_logit, logit);
        ranked_tiles_.emplace_back(-max_logit, output_tile);
    }
    std::ranges::nth_element(ranked_tiles_, ranked_tiles_.begin() + selection.max_biased_tiles);
    top_tiles_.clear();
    for (int i = 0; i < selection.max_biased_tiles; ++i) top_tiles_.push_back(ranked_tiles_[i].second);
    return top_tiles_;
}

TokenId CpuBackend::select_draft(std::span<float> logits, TokenId previous_token, const DraftSelection& selection) {
    const std::span<const int> output_tiles = select_top_tiles(logits, selection);
    const Rows bias = markov_bias_.resize(1, static_cast<int>(logits.size()));
    if (selection.markov_head != nullptr) {
        const Rows input = markov_input_.resize(1, selection.markov_head->input.column_count);
        embed_tokens(selection.markov_head->input, std::span(&previous_token, 1), input);
        project(input, {{selection.markov_head->output, bias, output_tiles}});
    }
    const float* max_logit = get_tile_logits(logits, output_tiles.front()).data();
    for (const int output_tile : output_tiles) {
        for (float& logit : get_tile_logits(logits, output_tile)) {
            if (selection.markov_head != nullptr) logit += bias[0][&logit - logits.data()];
            if (logit > *max_logit) max_logit = &logit;
        }
    }
    const auto index = static_cast<TokenId>(max_logit - logits.data());
    return selection.token_ids.empty() ? index : selection.token_ids[index];
}

void CpuBackend::select_drafts(Rows logits, std::span<const DraftChain> chains, const DraftSelection& selection,
                               std::vector<TokenId>& drafts) {
    drafts.clear();
    for (const DraftChain& chain : chains) {
        TokenId token = chain.previous_token;
        for (int i = 0; i < chain.row_count; ++i)
            token = drafts.emplace_back(select_draft(logits[chain.first_row + i], token, selection));
    }
}

}  // namespace runnel
