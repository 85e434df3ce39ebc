#pragma once

#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "ops/cpu/kernels.h"
#include "ops/memory.h"

namespace runnel::cpu {

/// Distributes attention tiles over the thread pool. With few tiles, each split of a tile's keys is a separate task.
class SplitAttention {
public:
    SplitAttention(const Kernels& kernels, ThreadPool& pool, Memory& memory)
        : kernels_(kernels), pool_(pool), partials_(memory) {}

    /// Sets each tile's first_split and split_count, then computes its attention.
    void attend_tiles(std::span<AttentionTile> tiles);

private:
    struct TileProgress {
        int first_task;
        size_t first_partial;
        int splits_left;
    };

    const Kernels& kernels_;
    ThreadPool& pool_;
    std::vector<TileProgress> progress_;
    Scratch<PartialAttention> partials_;
};

}  // namespace runnel::cpu
