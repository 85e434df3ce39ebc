#include <algorithm>

#include "base/arithmetic.h"
#include "ops/cuda/cuda_backend.h"

namespace runnel::cuda {
namespace {

/// A grid of up to this many blocks underuses the GPU, so each block is split along the KV sequence.
constexpr int max_blocks_to_split = 256;
/// Slices with fewer rows would leave most query slots of a prefill block empty.
constexpr int min_prefill_rows = 17;

HeadsInput make_heads_input(const AttentionHeads& heads) {
    return {.data = heads.rows.data,
            .norm_weight = heads.norm != nullptr ? heads.norm->weight.data() : nullptr,
            .angles = heads.angles.column_count > 0 ? heads.angles.data : nullptr,
            .stride = heads.rows.column_count,
            .epsilon = heads.norm != nullptr ? heads.norm->epsilon : 0};
}

CacheLayer make_cache_layer(const KvLayer& layer) {
    const auto [key_offset, key_type] = layer.get_key_slab(0);
    const auto [value_offset, value_type] = layer.get_value_slab(0);
    const size_t head_bytes = layer.get_key_slab(1).offset - key_offset;
    return {key_offset, value_offset, head_bytes, key_type, value_type, layer.get_head_count(), layer.get_head_size()};
}

}  // namespace

void CudaBackend::compute_rope_angles(std::span<const SequenceSlice> slices, std::span<const float> frequencies,
                                      Rows out) {
    AnglesArgs angles{{}, metadata_.stage_rows(slices), out.data, out.row_count, out.column_count / 2};
    std::ranges::copy(frequencies, angles.frequencies.begin());
    launch_threads(kernel::compute_rope_angles, int64_t{out.row_count} * angles.pair_count, angles);
}

void CudaBackend::store_kv(AttentionHeads keys, ConstRows values, const KvLayer& layer,
                           std::span<const SequenceSlice> slices) {
    const HeadsInput value_heads{.data = values.data, .stride = values.column_count};
    launch_threads(kernel::store_kv, int64_t{values.row_count} * layer.get_head_count() * warp_size,
                   {make_heads_input(keys), value_heads, make_cache_layer(layer), metadata_.stage_rows(slices),
                    values.row_count, device_clamped_count_.data<int>()});
}

int64_t CudaBackend::count_clamped_values() {
    unsigned count = 0;
    stream_.download(&count, device_clamped_count_.data(), sizeof count);
    if (count > 0) stream_.fill_zero(device_clamped_count_.data(), sizeof count);
    return clamped_count_ += count;
}

void CudaBackend::compute_attention(AttentionHeads queries, const KvLayer& layer, std::span<const SequenceSlice> slices,
                                    AttentionMask mask, Rows out) {
    const int gqa_ratio = out.column_count / layer.get_head_size() / layer.get_head_count();
    const int heads_per_tile = std::min(gqa_ratio, attention_slot_count);
    const AttendArgs args{.queries = make_heads_input(queries),
                          .cache = make_cache_layer(layer),
                          .metadata = metadata_.stage_rows(slices),
                          .out = out.data,
                          .gqa_ratio = gqa_ratio,
                          .heads_per_tile = heads_per_tile,
                          .head_group_count = layer.get_head_count() * ceil_div(gqa_ratio, heads_per_tile),
                          .is_causal = mask.is_causal ? 1 : 0,
                          .window = mask.window_size,
                          .row_count = out.row_count};
    const bool has_f16_cache = args.cache.key_type == BlockType::F16 && args.cache.value_type == BlockType::F16;
    const bool uses_prefill = can_use_f16_activations(out.row_count) && has_f16_cache && layer.get_head_size() % 2 == 0;
    const int head_capacity = layer.get_head_size() <= 64 ? 64 : 128;
    attend_batch_invariant(args, slices, head_capacity, uses_prefill ? min_prefill_rows - 1 : out.row_count);
    if (uses_prefill) attend_prefill_f16(args, slices, head_capacity);
}

/// Reverses the tile order, because the last tiles take the longest under a causal mask.
std::span<const RowTile> CudaBackend::stage_tiles(std::span<const SequenceSlice> slices, int min_rows, int max_rows,
                                                  int rows_per_tile) {
    row_tiles_.clear();
    for (const SequenceSlice& slice : slices) {
        if (slice.row_count < min_rows || slice.row_count > max_rows) continue;
        for (int first_row = 0; first_row < slice.row_count; first_row += rows_per_tile)
            row_tiles_.push_back({slice.first_row + first_row, std::min(rows_per_tile, slice.row_count - first_row)});
    }
    std::ranges::reverse(row_tiles_);
    return {stream_.stage_table<RowTile>(row_tiles_), row_tiles_.size()};
}

void CudaBackend::attend_batch_invariant(AttendArgs args, std::span<const SequenceSlice> slices, int head_capacity,
                                         int max_rows) {
    const std::span tiles = stage_tiles(slices, 1, max_rows, attention_slot_count / args.heads_per_tile);
    args.tiles = tiles.data();
    int64_t block_count = std::ssize(tiles) * args.head_group_count;
    if (block_count <= max_blocks_to_split) {
        if (split_counters_.size() == 0)
            split_counters_ = Buffer::make_zeroed(stream_, sizeof(unsigned) * max_blocks_to_split);
        block_count *= attention_split_count;
        args.partials = partials_.resize(static_cast<int>(block_count) * attention_slot_count, head_capacity + 2).data;
        args.split_counters = split_counters_.data<unsigned>();
    }
    stream_.launch(head_capacity == 64 ? kernel::attend_64 : kernel::attend_128, block_count, args);
}

void CudaBackend::attend_prefill_f16(AttendArgs args, std::span<const SequenceSlice> slices, int head_capacity) {
    const std::span tiles = stage_tiles(slices, min_prefill_rows, args.row_count,
                                        get_prefill_query_count(head_capacity) / args.heads_per_tile);
    if (tiles.empty()) return;
    const int64_t query_count = int64_t{args.row_count} * args.gqa_ratio * args.cache.head_count;
    args.tiles = tiles.data();
    args.f16_queries = f16_activations_.reserve(query_count * round_up(args.cache.head_size, warp_size));
    launch_threads(kernel::prepare_queries, query_count * warp_size, args);
    stream_.launch(head_capacity == 64 ? kernel::attend_prefill_64 : kernel::attend_prefill_128,
                   std::ssize(tiles) * args.head_group_count, args);
}

}  // namespace runnel::cuda
