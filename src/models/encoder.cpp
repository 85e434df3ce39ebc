#include "models/encoder.h"

#include <algorithm>
#include <ranges>

namespace runnel {
namespace {

std::vector<float> compute_row_mean(ConstRows x) {
    std::vector<double> sums(x.column_count);
    for (int row = 0; row < x.row_count; ++row) {
        for (int i = 0; i < x.column_count; ++i) sums[i] += x[row][i];
    }
    std::vector<float> mean(x.column_count);
    for (int i = 0; i < x.column_count; ++i) mean[i] = static_cast<float>(sums[i] / x.row_count);
    return mean;
}

}  // namespace

Encoder::Encoder(Backend& backend, DecoderWeights weights, Pooling pooling)
    : backend_(backend), weights_(std::move(weights)), pooling_(pooling) {
    if (pooling != Pooling::First) return;
    for (int i = weights_.get_layer_count() - 1; i >= 0 && !truncation_layer_; --i) {
        if (const Convolution* const convolution = weights_.layers[i].get_convolution()) {
            kept_row_count_ += convolution->centered_kernel ? convolution->centered_kernel->size / 2 : 0;
        } else {
            truncation_layer_ = i;
        }
    }
}

EncoderTask Encoder::encode_texts(std::vector<EncoderInput> inputs) {
    std::vector<SequenceSlice> slices;
    std::vector<TokenId> tokens;
    for (const EncoderInput& input : inputs) {
        const int token_count = static_cast<int>(input.tokens.size());
        slices.push_back({.first_row = static_cast<int>(tokens.size()),
                          .row_count = token_count,
                          .attended_token_count = token_count - input.padding_token_count});
        tokens.insert(tokens.end(), input.tokens.begin(), input.tokens.end());
    }
    const OwnedRows residual(backend_.get_memory(), static_cast<int>(tokens.size()), weights_.get_hidden_size());
    Rows hidden = residual.rows;
    backend_.embed_tokens(weights_.embedding, tokens, hidden);
    for (int i = 0; i < weights_.get_layer_count(); ++i) {
        if (i > 0) co_await next_step;
        const Layer& layer = weights_.layers[i];
        runner_.set_slices(caches_.attach_caches(slices, layer));
        if (i == truncation_layer_) {
            runner_.cache_mixer_inputs(layer, hidden);
            hidden = keep_first_rows(hidden, slices);
        }
        runner_.run_layer(layer, hidden);
    }
    for (const auto& [input, slice] : std::views::zip(inputs, slices)) {
        const ConstRows embeddings = pool_embeddings(hidden.slice(slice.first_row, slice.row_count));
        std::copy_n(embeddings.data, embeddings.size(), input.output);
    }
    clamped_value_count_ = backend_.count_clamped_values();
}

/// Truncates each slice after all keys and values are stored. A later convolution reads zeros past the truncation,
/// which corrupts only the rows that were kept as lookahead.
Rows Encoder::keep_first_rows(Rows hidden, std::vector<SequenceSlice>& slices) {
    std::vector<SequenceSlice> cached_slices = runner_.get_slices();
    int row = 0;
    for (const auto& [slice, cached_slice] : std::views::zip(slices, cached_slices)) {
        cached_slice.cached_token_count = slice.row_count;
        cached_slice.row_count = slice.row_count = std::min(slice.row_count, kept_row_count_);
        backend_.move_rows(hidden, slice.first_row, slice.row_count, row);
        cached_slice.first_row = slice.first_row = row;
        row += slice.row_count;
    }
    runner_.set_slices(cached_slices);
    return hidden.slice(0, row);
}

/// Returns one row per token, or one pooled row. In host memory; valid until the next call.
ConstRows Encoder::pool_embeddings(Rows states) {
    if (pooling_ == Pooling::First) states = states.slice(0, 1);
    if (pooling_ == Pooling::Last) states = states.slice(states.row_count - 1, 1);
    Rows hidden = normalized_.resize(states.row_count, states.column_count);
    backend_.apply_rms_norm(states, weights_.final_norm, hidden);
    if (pooling_ == Pooling::Mean) {
        const std::vector<float> mean = compute_row_mean(backend_.download_rows(hidden));
        hidden.row_count = 1;
        backend_.get_memory().upload(hidden.data, mean.data(), hidden.size_bytes());
    }
    if (!weights_.projection) return backend_.download_rows(hidden);
    const Rows out = projected_.resize(hidden.row_count, weights_.projection->row_count);
    backend_.project(hidden, {{*weights_.projection, out}});
    return backend_.download_rows(out);
}

int64_t Encoder::estimate_bytes_per_row() const {
    // The residual stream, a convolution's [B | C | v], queries, keys, values, the KV cache, and packed inputs.
    constexpr int64_t hidden_size_buffers = 12;
    int max_intermediate_size = 0;
    for (const Layer& layer : weights_.layers)
        max_intermediate_size = std::max(max_intermediate_size, layer.feed_forward.up.row_count);
    return int64_t{sizeof(float)} * (hidden_size_buffers * weights_.get_hidden_size() + max_intermediate_size);
}

}  // namespace runnel
