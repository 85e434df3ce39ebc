#include "models/vision_tower.h"

#include <algorithm>

#include "models/layer_runner.h"
#include "models/patch_grid.h"
#include "ops/kv_pages.h"

namespace runnel {
namespace {

/// Range sizes are multiples of `patches_per_group`. On a CPU, which is batch-invariant, a few hundred patches
/// amortize reading the weights. A large tile gets smaller ranges, because each patch attends to all patches.
std::vector<PatchRange> split_patches(const Backend& backend, int patch_count, int patches_per_group) {
    if (backend.get_capabilities().has_fast_prefill) return {{0, patch_count}};
    const int max_patches = std::clamp((1 << 21) / patch_count, 48, 256);
    const int range_size = round_up(ceil_div(patch_count, ceil_div(patch_count, max_patches)), patches_per_group);
    std::vector<PatchRange> ranges;
    for (int first = 0; first < patch_count; first += range_size)
        ranges.push_back({first, std::min(range_size, patch_count - first)});
    return ranges;
}

}  // namespace

/// The state of one tile between steps. Its buffers are not reused, because allocation is cheap compared with encoding.
struct TilePass {
    Backend& backend;
    const VisionWeights& weights;
    const PatchGrid grid;
    const std::vector<float> adapter_scales;
    const int patch_count = grid.row_count * grid.column_count;
    Memory& memory = backend.get_memory();
    KvPages pages{memory, weights.kv_layout, patch_count};
    OwnedRows hidden{memory, patch_count, weights.hidden_size};
    OwnedRows rope_angles{memory, patch_count, 4 * static_cast<int>(weights.rope_frequencies.size())};
    OwnedRows projections{memory, patch_count,
                          weights.hidden_size * (std::ranges::any_of(weights.layers, &Layer::get_convolution) ? 3 : 1)};
    RowBuffer input{memory};
    LayerRunner runner{backend};

    /// Makes `patches` the runner's batch for `layer`, and returns their hidden states.
    Rows select_patches(const Layer& layer, PatchRange patches) {
        const SequenceSlice slice{.row_count = patches.count,
                                  .position = patches.first,
                                  .page_table = pages.data(),
                                  .adapter_scales = adapter_scales,
                                  .attended_token_count = patch_count};
        const Rows layer_projections{projections.rows.data, patch_count,
                                     weights.hidden_size * (layer.get_convolution() ? 3 : 1)};
        runner.set_slices({&slice, 1}, ImageContext{grid.column_count, rope_angles.rows, layer_projections});
        return hidden.rows.slice(patches.first, patches.count);
    }

    Rows upload_rows(const std::vector<float>& values, Rows destination) {
        memory.upload(destination.data, values.data(), destination.size_bytes());
        return destination;
    }

    void embed_patches(PatchRange patches) {
        backend.set_lora_batch(std::array{SequenceSlice{.row_count = patches.count, .adapter_scales = adapter_scales}});
        const Rows x = hidden.rows.slice(patches.first, patches.count);
        upload_rows(grid.compute_rope_angles(patches), rope_angles.rows.slice(patches.first, patches.count));
        if (weights.position_embeddings.empty()) {
            backend.clear_rows(x);
        } else {
            upload_rows(grid.interpolate_positions(patches), x);
        }
        const Rows pixels = input.resize(x.row_count, weights.patch_embedding.column_count);
        backend.add_projection(upload_rows(grid.extract_pixels(patches), pixels), weights.patch_embedding, x);
        if (weights.embedding_norm) backend.apply_rms_norm(x, *weights.embedding_norm, x);
    }

    /// Returns one row per group: the concatenated hidden states of its patches, in row-major order.
    Rows merge_patches(PatchRange groups) {
        const int factor = weights.merge_factor;
        const int groups_per_row = grid.column_count / factor;
        const int line_size = factor * weights.hidden_size;  // one row of a group's patches
        const ConstRows lines{hidden.rows.data, patch_count / factor, line_size};
        const Rows merged = input.resize(groups.count, factor * line_size);
        for (int row = 0; row < groups.count;) {
            const int y = (groups.first + row) / groups_per_row;
            const int x = (groups.first + row) % groups_per_row;
            const Rows out = merged.slice(row, std::min(groups.count - row, groups_per_row - x));
            for (int i = 0; i < factor; ++i)
                backend.copy_rows(lines.slice((y * factor + i) * groups_per_row + x, out.row_count), out,
                                  i * line_size);
            row += out.row_count;
        }
        return merged;
    }

    void run_projector(PatchRange groups, Rows embeddings) {
        backend.set_lora_batch(std::array{SequenceSlice{.row_count = groups.count, .adapter_scales = adapter_scales}});
        const Rows merged = merge_patches(groups);
        const Rows patches{merged.data, groups.count * weights.get_patches_per_group(), weights.hidden_size};
        backend.apply_layer_norm(patches, weights.final_norm, patches);
        if (weights.merged_norm) backend.apply_layer_norm(merged, *weights.merged_norm, merged);
        const Rows out = embeddings.slice(groups.first, groups.count);
        backend.clear_rows(out);
        backend.add_feed_forward(merged, weights.projector, out);
    }
};

EncoderTask VisionTower::encode_tile(std::shared_ptr<const ImageTile> tile, std::vector<float> adapter_scales,
                                     OwnedRows& embeddings) const {
    TilePass pass{backend_, weights_, PatchGrid{weights_, tile->image}, std::move(adapter_scales)};
    const int patches_per_group = weights_.get_patches_per_group();
    const std::vector<PatchRange> ranges = split_patches(backend_, pass.patch_count, patches_per_group);
    OwnedRows result(pass.memory, pass.patch_count / patches_per_group, weights_.get_output_size());
    for (const PatchRange patches : ranges) {
        pass.embed_patches(patches);
        co_await next_step;
    }
    for (const Layer& layer : weights_.layers) {
        for (const PatchRange patches : ranges) {
            pass.runner.cache_mixer_inputs(layer, pass.select_patches(layer, patches));
            co_await next_step;
        }
        for (const PatchRange patches : ranges) {
            pass.runner.run_mixer(layer, pass.select_patches(layer, patches));
            co_await next_step;
            pass.runner.run_feed_forward(layer, pass.select_patches(layer, patches));
            co_await next_step;
        }
    }
    for (const auto [first, count] : ranges) {
        pass.run_projector({first / patches_per_group, count / patches_per_group}, result.rows);
        co_await next_step;
    }
    backend_.download_rows({});  // throws any deferred device error before the result can be cached
    embeddings = std::move(result);
}

}  // namespace runnel
