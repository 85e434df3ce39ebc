#include "models/layer_runner.h"

#include <algorithm>

namespace runnel {

void LayerRunner::set_slices(std::span<const SequenceSlice> slices, std::optional<ImageContext> image) {
    slices_.assign(slices.begin(), slices.end());
    image_ = image;
    backend_.set_lora_batch(slices);
    for (auto& [rope, angles] : angles_) angles.rows.reset();
}

/// `add(out)` adds the output of the mixer or of the feed-forward network to `out`.
template <typename Add>
void LayerRunner::add_branch(Rows hidden, const std::optional<RmsNorm>& post_norm, const Add& add) {
    if (!post_norm) return add(hidden);
    const Rows branch = branch_.resize(hidden.row_count, hidden.column_count);
    backend_.clear_rows(branch);
    add(branch);
    backend_.add_rms_norm(branch, *post_norm, hidden);
}

void LayerRunner::run_layer(const Layer& layer, Rows hidden) {
    run_mixer(layer, hidden);
    run_feed_forward(layer, hidden);
}

void LayerRunner::run_mixer(const Layer& layer, Rows hidden) {
    add_branch(hidden, layer.mixer_post_norm, [&](Rows out) {
        layer.get_attention() ? add_attention(hidden, layer.mixer_norm, *layer.get_attention(), out)
                              : add_convolution(hidden, layer.mixer_norm, *layer.get_convolution(), out);
    });
}

void LayerRunner::run_feed_forward(const Layer& layer, Rows hidden) {
    add_branch(hidden, layer.feed_forward_post_norm, [&](Rows out) {
        const MatmulInput x = normalize_input(hidden, layer.feed_forward_norm);
        layer.router ? backend_.add_experts(x, *layer.router, layer.feed_forward, out)
                     : backend_.add_feed_forward(x, layer.feed_forward, out);
    });
}

void LayerRunner::cache_mixer_inputs(const Layer& layer, Rows hidden) {
    const MatmulInput x = normalize_input(hidden, layer.mixer_norm);
    if (!image_) return store_kv(x, *layer.get_attention());
    const Rows out = image_->projections.slice(slices_.front().position, hidden.row_count);
    layer.get_attention() ? project_qkv(x, *layer.get_attention(), out)
                          : backend_.project(x, {{layer.get_convolution()->gated.input, out}});
}

void LayerRunner::store_kv(MatmulInput x, const Attention& attention) {
    const Rows keys = keys_.resize(x.rows.row_count, attention.key.row_count);
    const Rows values = values_.resize(x.rows.row_count, attention.value.row_count);
    backend_.project(x, {{attention.key, keys}, {attention.value, values}});
    backend_.store_kv(prepare_heads(keys, attention.key_norm, attention), values, attention.kv_layer, slices_);
}

/// An RMS norm is fused into the matmul that reads the result.
MatmulInput LayerRunner::normalize_input(ConstRows x, const Norm& norm) {
    if (const auto* const rms_norm = std::get_if<RmsNorm>(&norm)) return {x, *rms_norm};
    const Rows normalized = normalized_.resize(x.row_count, x.column_count);
    backend_.apply_layer_norm(x, std::get<LayerNorm>(norm), normalized);
    return normalized;
}

/// Computes `queries`, and stores the keys and values unless they are cached.
void LayerRunner::project_qkv(MatmulInput x, const Attention& attention, Rows queries) {
    const auto is_cached = [](const SequenceSlice& slice) {
        return slice.cached_token_count >= slice.position + slice.row_count;
    };
    if (std::ranges::all_of(slices_, is_cached)) return backend_.project(x, {{attention.query, queries}});
    const Rows keys = keys_.resize(queries.row_count, attention.key.row_count);
    const Rows values = values_.resize(queries.row_count, attention.value.row_count);
    backend_.project(x, {{attention.query, queries}, {attention.key, keys}, {attention.value, values}});
    backend_.store_kv(prepare_heads(keys, attention.key_norm, attention), values, attention.kv_layer, slices_);
}

void LayerRunner::add_attention(ConstRows x, const Norm& norm, const Attention& attention, Rows out) {
    const Rows queries = image_ ? image_->projections.slice(slices_.front().position, out.row_count)
                                : queries_.resize(out.row_count, attention.query.row_count);
    const Rows mixed = mixed_.resize(out.row_count, attention.query.row_count);
    if (!image_) project_qkv(normalize_input(x, norm), attention, queries);
    backend_.compute_attention(prepare_heads(queries, attention.query_norm, attention), attention.kv_layer, slices_,
                               attention.mask, mixed);
    if (attention.gate) {
        const Rows gates = gates_.resize(out.row_count, attention.gate->row_count);
        backend_.project(normalize_input(x, norm), {{*attention.gate, gates}});
        backend_.apply_head_gates(mixed, gates);
    }
    backend_.add_projection(mixed, attention.output, out);
}

void LayerRunner::add_convolution(ConstRows x, const Norm& norm, const Convolution& convolution, Rows out) {
    const Rows mixed = mixed_.resize(out.row_count, out.column_count);
    if (!convolution.centered_kernel) {
        backend_.apply_gated_conv(normalize_input(x, norm), convolution.gated, slices_, mixed);
    } else if (image_) {
        backend_.apply_gated_conv2d(image_->projections, image_->grid_width, *convolution.centered_kernel,
                                    slices_.front().position, mixed);
    } else {
        const Rows gates = gates_.resize(out.row_count, convolution.gated.input.row_count);
        backend_.project(normalize_input(x, norm), {{convolution.gated.input, gates}});
        for (const SequenceSlice& slice : slices_) {
            backend_.apply_gated_conv2d(gates.slice(slice.first_row, slice.row_count), slice.row_count,
                                        *convolution.centered_kernel, 0, mixed.slice(slice.first_row, slice.row_count));
        }
    }
    backend_.add_projection(mixed, convolution.output, out);
}

AttentionHeads LayerRunner::prepare_heads(Rows rows, const std::optional<RmsNorm>& norm, const Attention& attention) {
    const RmsNorm* const head_norm = norm ? &*norm : nullptr;
    if (image_) return {rows, head_norm, image_->rope_angles.slice(slices_.front().position, rows.row_count)};
    const std::vector<float>& rope_frequencies = attention.rope_frequencies;
    RopeAngles& angles = angles_.try_emplace(rope_frequencies, backend_.get_memory()).first->second;
    if (!angles.rows) {
        angles.rows = angles.buffer.resize(rows.row_count, 2 * static_cast<int>(rope_frequencies.size()));
        backend_.compute_rope_angles(slices_, rope_frequencies, *angles.rows);
    }
    return {rows, head_norm, *angles.rows};
}

}  // namespace runnel
