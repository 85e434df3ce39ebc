#include "models/drafter.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.h"

namespace runnel {

Drafter::Drafter(Backend& backend, DrafterWeights weights, const DecoderWeights& target, DraftVocabOptions options)
    : backend_(backend),
      weights_(std::move(weights)),
      embedding_(weights_.embedding.value_or(target.embedding)),
      head_(weights_.head.value_or(target.head)),
      head_tokens_(backend.upload_constant(weights_.head_tokens)),
      options_(options),
      is_tile_active_(head_.count_output_tiles()) {
    const int max_rows = weights_.head_tokens.empty() ? options.common_token_count : head_.row_count;
    active_tiles_.resize(ceil_div(std::min(head_.row_count, max_rows), output_tile_size));
    std::iota(active_tiles_.begin(), active_tiles_.end(), 0);
    std::fill_n(is_tile_active_.begin(), active_tiles_.size(), true);
}

void Drafter::add_head_tokens(std::span<const TokenId> tokens) {
    if (active_tiles_.size() == is_tile_active_.size()) return;
    for (const TokenId token : tokens) {
        if (!is_tile_active_[token / output_tile_size]) active_tiles_.push_back(token / output_tile_size);
        is_tile_active_[token / output_tile_size] = true;
    }
}

void Drafter::use_full_head() {
    active_tiles_.resize(is_tile_active_.size());
    std::iota(active_tiles_.begin(), active_tiles_.end(), 0);
}

void Drafter::store_context(ConstRows aux_hidden_states, std::span<const SequenceSlice> slices) {
    const Rows context = residual_.resize(aux_hidden_states.row_count, weights_.get_hidden_size());
    backend_.project(aux_hidden_states, {{weights_.context_projection, context}});
    backend_.apply_rms_norm(context, weights_.context_norm, context);
    runner_.set_slices(slices);
    for (const Layer& layer : weights_.layers) runner_.store_kv(context, *layer.get_attention());
}

/// Runs one forward pass over the blocks [anchor, mask, mask, ...]. Each attends to its context and to all its slots.
Rows Drafter::run_blocks(std::span<const DraftRequest> requests) {
    tokens_.clear();
    slices_.clear();
    for (const DraftRequest& request : requests) {
        const int slot_count = weights_.samples_from_anchor ? request.draft_count : request.draft_count + 1;
        const int first_row = static_cast<int>(tokens_.size());
        slices_.push_back({first_row, slot_count, request.position, /*cached_token_count=*/0, request.page_table});
        tokens_.push_back(request.anchor);
        tokens_.insert(tokens_.end(), slot_count - 1, weights_.mask_token);
    }
    runner_.set_slices(slices_);
    const Rows hidden = residual_.resize(static_cast<int>(tokens_.size()), weights_.get_hidden_size());
    backend_.embed_tokens(embedding_, tokens_, hidden);
    for (const Layer& layer : weights_.layers) runner_.run_layer(layer, hidden);
    backend_.apply_rms_norm(hidden, weights_.final_norm, hidden);
    return hidden;
}

std::span<const DraftToken> Drafter::propose(std::span<const DraftRequest> requests) {
    const Rows states = run_blocks(requests);
    logits_ = logit_buffer_.resize(states.row_count, head_.row_count);
    backend_.project(states, {{head_, logits_, active_tiles_}});
    chains_.clear();
    for (size_t i = 0; i < requests.size(); ++i) {
        const int draft_count = requests[i].draft_count;
        chains_.push_back({slices_[i].first_row + slices_[i].row_count - draft_count, draft_count, requests[i].anchor});
    }
    const MarkovHead* const markov_head = weights_.markov_head ? &*weights_.markov_head : nullptr;
    const DraftSelection selection{active_tiles_, options_.max_biased_tiles, markov_head, head_tokens_};
    backend_.select_drafts(logits_, chains_, selection, tokens_);
    drafts_.clear();
    for (const TokenId token : tokens_) drafts_.push_back({token, 1});
    if (!weights_.confidence_weights.empty()) compute_confidences(states);
    return drafts_;
}

/// Confidence is the sigmoid of a linear function of the row's hidden state and the previous token's Markov input.
void Drafter::compute_confidences(Rows states) {
    const std::span<const float> weights = weights_.confidence_weights;
    const ConstRows state = backend_.download_rows(states);
    tokens_.clear();
    for (const DraftChain& chain : chains_) {
        for (int row = chain.first_row; row < chain.first_row + chain.row_count; ++row) {
            const size_t i = tokens_.size();
            tokens_.push_back(row == chain.first_row ? chain.previous_token : drafts_[i - 1].token);
            drafts_[i].confidence =
                std::inner_product(state[row].begin(), state[row].end(), weights.begin(), weights_.confidence_bias);
        }
    }
    if (const std::span<const float> markov_weights = weights.subspan(states.column_count); !markov_weights.empty()) {
        const Rows inputs =
            markov_inputs_.resize(static_cast<int>(tokens_.size()), static_cast<int>(markov_weights.size()));
        backend_.embed_tokens(weights_.markov_head->input, tokens_, inputs);
        const ConstRows input = backend_.download_rows(inputs);
        for (int i = 0; i < input.row_count; ++i) {
            float& sum = drafts_[i].confidence;
            sum = std::inner_product(markov_weights.begin(), markov_weights.end(), input[i].begin(), sum);
        }
    }
    for (DraftToken& draft : drafts_) draft.confidence = 1 / (1 + std::exp(-draft.confidence));
}

}  // namespace runnel
