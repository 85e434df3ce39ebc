#include "ops/cpu/split_attention.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "base/arithmetic.h"

namespace runnel::cpu {

void SplitAttention::attend_tiles(std::span<AttentionTile> tiles) {
    constexpr int min_tiles_per_thread = 8;
    int task_count = 0;
    size_t partial_count = 0;
    progress_.clear();
    for (AttentionTile& tile : tiles) {
        tile.first_split = std::max(tile.visible_key_count - tile.window_size, 0) / keys_per_split;
        const int key_count = tile.visible_key_count + (tile.is_causal ? tile.row_count - 1 : 0);
        tile.split_count = ceil_div(key_count, keys_per_split) - tile.first_split;
        progress_.push_back({task_count, partial_count, tile.split_count});
        task_count += tile.split_count;
        partial_count += size_t{1} * tile.split_count * tile.row_count * tile.head_count;
    }
    const int tile_count = static_cast<int>(tiles.size());
    if (task_count == tile_count || tile_count >= min_tiles_per_thread * pool_.size())
        return pool_.parallel_for(tile_count, [&](int tile, int /*thread*/) { kernels_.attend_tile(tiles[tile]); });
    PartialAttention* const storage = partials_.reserve(std::bit_ceil(partial_count));
    pool_.parallel_for(task_count, [&](int task, int /*thread*/) {
        TileProgress& progress = *(std::ranges::upper_bound(progress_, task, {}, &TileProgress::first_task) - 1);
        const AttentionTile& tile = tiles[&progress - progress_.data()];
        PartialAttention* const partials = storage + progress.first_partial;
        kernels_.attend_split(tile, task - progress.first_task, partials);
        // The thread that finishes a tile's last split merges the splits, which avoids a barrier.
        if (--std::atomic_ref(progress.splits_left) == 0) kernels_.merge_splits(tile, partials);
    });
}

}  // namespace runnel::cpu
