#include "models/decoder.h"

#include <algorithm>

namespace runnel {

void ForwardBatch::add_slice(std::span<const TokenId> new_tokens, SequenceSlice slice) {
    tokens.append_range(new_tokens);
    slice.first_row = slices.empty() ? 0 : slices.back().first_row + slices.back().row_count;
    slice.row_count = static_cast<int>(tokens.size()) - slice.first_row;
    slices.push_back(slice);
}

void ForwardBatch::clear() {
    tokens.clear();
    device_tokens = nullptr;
    embeddings.clear();
    slices.clear();
}

Decoder::Decoder(Backend& backend, DecoderWeights weights, std::vector<int> aux_layers)
    : backend_(backend), weights_(std::move(weights)), aux_layers_(std::move(aux_layers)) {
    for (int i = 0; i < weights_.get_layer_count(); ++i) {
        if (weights_.layers[i].get_attention() != nullptr) last_attention_layer_ = i;
    }
    tail_layer_ = std::max(last_attention_layer_, aux_layers_.empty() ? 0 : std::ranges::max(aux_layers_));
    for (const Layer& layer : std::span(weights_.layers).subspan(tail_layer_)) {
        if (const Convolution* const conv = layer.get_convolution()) tail_lookback_ += conv->gated.kernel_size - 1;
    }
}

Rows Decoder::forward(const ForwardBatch& batch) {
    Rows hidden = embed_inputs(batch);
    const bool truncates_tail = std::ranges::any_of(batch.slices, [this](const SequenceSlice& slice) {
        return slice.row_count > slice.output_count + tail_lookback_;
    });
    for (int i = 0; i < weights_.get_layer_count(); ++i) {
        const Layer& layer = weights_.layers[i];
        save_aux_hidden_states(i, hidden);
        backend_.set_batch_invariant(i >= last_attention_layer_ &&
                                     std::ssize(batch.slices) <= backend_.get_capabilities().max_invariant_rows);
        if (truncates_tail && i == tail_layer_) {
            if (layer.get_attention()) runner_.cache_mixer_inputs(layer, hidden);
            hidden = keep_last_rows(hidden, tail_lookback_);
        }
        runner_.run_layer(layer, hidden);
    }
    backend_.set_batch_invariant(false);
    save_aux_hidden_states(weights_.get_layer_count(), hidden);
    return keep_last_rows(hidden, 0);
}

Rows Decoder::compute_device_logits(Rows states, std::span<const SequenceSlice> lora_slices) {
    backend_.set_lora_batch(lora_slices);
    const Rows out = output_buffer_.resize(states.row_count, weights_.get_vocab_size());
    backend_.project({states, weights_.final_norm}, {{weights_.head, out}});
    return out;
}

Rows Decoder::embed_inputs(const ForwardBatch& batch) {
    runner_.set_slices(batch.slices);
    const Rows hidden = residual_.resize(static_cast<int>(batch.tokens.size()), weights_.get_hidden_size());
    aux_states_ = aux_buffer_.resize(hidden.row_count, hidden.column_count * static_cast<int>(aux_layers_.size()));
    batch.device_tokens != nullptr ? backend_.embed_device_tokens(weights_.embedding, batch.device_tokens, hidden)
                                   : backend_.embed_tokens(weights_.embedding, batch.tokens, hidden);
    for (const auto& [row, values] : batch.embeddings)
        backend_.copy_rows(values, hidden.slice(row, values.row_count), 0);
    return hidden;
}

void Decoder::save_aux_hidden_states(int layer, ConstRows hidden) {
    for (size_t i = 0; i < aux_layers_.size(); ++i) {
        if (aux_layers_[i] == layer) backend_.copy_rows(hidden, aux_states_, static_cast<int>(i) * hidden.column_count);
    }
}

/// Truncates each slice to its outputs and the `lookback` rows before them, after all keys and values are stored. A
/// later convolution starts from a stale state, which corrupts only the lookback rows.
Rows Decoder::keep_last_rows(Rows hidden, int lookback) {
    kept_slices_ = runner_.get_slices();
    int row = 0;
    for (SequenceSlice& slice : kept_slices_) {
        const int dropped_count = std::max(slice.row_count - slice.output_count - lookback, 0);
        slice.row_count -= dropped_count;
        slice.position += dropped_count;
        slice.cached_token_count = slice.position + slice.row_count;
        backend_.move_rows(hidden, slice.first_row + dropped_count, slice.row_count, row);
        slice.first_row = row;
        row += slice.row_count;
    }
    runner_.set_slices(kept_slices_);
    return hidden.slice(0, row);
}

}  // namespace runnel
