#pragma once

// Batch-invariant, single-pass attention over the paged KV cache, on tensor cores.
//
// A block has 16 query slots. Each warp keeps an online softmax over its own pages. The warps of a split are merged in
// order, and then the splits. With few rows, each split has its own block and the last block to finish merges the
// results with the same arithmetic. Queries and softmax weights are split into two F16 terms (22 significant bits).

#include "ops/cuda/kernels/query_tile.h"

namespace runnel::cuda {

/// A slot's result over a subset of the keys, as stored in shared or global memory.
template <int size>
struct AttentionPartial {
    float output[size];  ///< the sum of exp(score - max_score) * value
    float max_score;
    float exp_sum;  ///< the sum of exp(score - max_score)
};

/// An AttentionPartial in the registers of eight threads, each of which holds every eighth dimension.
template <int size>
struct MergedAttention {
    std::array<float, size / 8> output{};
    float max_score = masked_score;
    float exp_sum = 0;

    static RUNNEL_DEVICE int get_dim(int i) { return 8 * i + get_thread_id() % 8; }

    /// read(address) must load one float.
    template <typename Read>
    static RUNNEL_DEVICE MergedAttention from_partial(const AttentionPartial<size>& partial, const Read& read) {
        MergedAttention result{.max_score = read(&partial.max_score), .exp_sum = read(&partial.exp_sum)};
#pragma unroll
        for (int i = 0; i < size / 8; ++i) result.output[i] = read(&partial.output[get_dim(i)]);
        return result;
    }

    RUNNEL_DEVICE void write(AttentionPartial<size>& partial) const {
#pragma unroll
        for (int i = 0; i < size / 8; ++i) partial.output[get_dim(i)] = output[i];
        if (get_dim(0) != 0) return;
        partial.max_score = max_score;
        partial.exp_sum = exp_sum;
    }

    /// Merging with an empty result leaves the other result bit-identical.
    RUNNEL_DEVICE void merge(const MergedAttention& other) {
        const float merged_max = max(max_score, other.max_score);
        const float own_weight = expf(max_score - merged_max);
        const float other_weight = expf(other.max_score - merged_max);
        max_score = merged_max;
        exp_sum = exp_sum * own_weight + other.exp_sum * other_weight;
#pragma unroll
        for (int i = 0; i < size / 8; ++i) output[i] = output[i] * own_weight + other.output[i] * other_weight;
    }
};

/// A block's queries, each divided by a power of two and split into two F16 terms.
template <int size>
struct SplitQueries {
    alignas(16) uint16_t parts[2][attention_slot_count][size + 32];  // the padding avoids bank conflicts
    float scales[attention_slot_count];
};

/// One warp's online softmax. A lane handles the slots quad and quad + 8, and eight keys of each page.
template <int size>
class WarpAttention {
public:
    RUNNEL_DEVICE WarpAttention(const SplitQueries<size>& queries, Pair<int> visible_counts, int window, int head_size)
        : queries_(queries),
          visible_counts_(visible_counts),
          window_(window),
          padded_size_(round_up(head_size, warp_size)) {}

    RUNNEL_DEVICE void add_page(int page, KvSlice keys, KvSlice values) {
        // The values are loaded together with the keys if there are enough registers.
        VectorBatch first_values;
        if constexpr (size == dims_per_batch) first_values = load_values(values, 0);
        PageScores scores{};
#pragma unroll
        for (int first_dim = 0; first_dim < size; first_dim += dims_per_batch) {
            if (first_dim > 0 && first_dim >= padded_size_) break;
            add_scores(scores, load_keys(keys, first_dim), first_dim);
        }
        const Pair<float> rescale = update_softmax(scores, page, keys, values);
        const SplitWeights weights = split_weights(scores);
#pragma unroll
        for (int first_dim = 0; first_dim < size; first_dim += dims_per_batch) {
            if (first_dim > 0 && first_dim >= padded_size_) break;
            accumulate_values(weights, size == dims_per_batch ? first_values : load_values(values, first_dim),
                              first_dim, rescale);
        }
    }

    RUNNEL_DEVICE void write(AttentionPartial<size>* slots) const {
#pragma unroll
        for (int row_half = 0; row_half < 2; ++row_half) {
            AttentionPartial<size>& slot = slots[get_quad() + 8 * row_half];
#pragma unroll
            for (int i = 0; i < size / 4; ++i)
                slot.output[8 * (i / 2) + 2 * get_quad_lane() + i % 2] = output_[i / 2][2 * row_half + i % 2];
            const float exp_sum = warp_reduce_sum<4>(exp_sum_[row_half]);
            if (get_quad_lane() != 0) continue;
            slot.max_score = max_score_[row_half];
            slot.exp_sum = exp_sum;
        }
    }

private:
    /// The number of dimensions whose loads are in flight together.
    static constexpr int dims_per_batch = size <= 64 ? 64 : 32;
    static constexpr int vectors_per_batch = dims_per_batch / 8;
    using VectorBatch = std::array<Half8, vectors_per_batch>;

    /// The softmax weights of the lane's two slots, scaled and split like SplitQueries.
    struct SplitWeights {
        Pair<Pair<Half8>> parts;  ///< [part][row_half]
        Pair<float> scales;
    };

    RUNNEL_DEVICE VectorBatch load_keys(KvSlice keys, int first_dim) const {
        return keys.load_vectors<vectors_per_batch>([&](int i) {
            const int segment = first_dim / 32 + i / 4;
            return 32 * segment < padded_size_ ? get_key_index(i % 4, segment, padded_size_) : -1;
        });
    }

    RUNNEL_DEVICE VectorBatch load_values(KvSlice values, int first_dim) const {
        return values.load_vectors<vectors_per_batch>(
            [&](int i) { return first_dim + 8 * i < padded_size_ ? get_value_index(first_dim / 8 + i) : -1; });
    }

    RUNNEL_DEVICE void add_scores(PageScores& scores, const VectorBatch& keys, int first_dim) const {
#pragma unroll
        for (int segment = 0; segment < dims_per_batch / 32; ++segment) {
            PageScores segment_scores{};  // tensor cores truncate, so accumulation chains are kept short
#pragma unroll
            for (int part = 1; part >= 0; --part) {
                const int dim = first_dim + 32 * segment + 8 * get_quad_lane();
                const auto upper = load<Half8>(&queries_.parts[part][get_quad()][dim]);
                const auto lower = load<Half8>(&queries_.parts[part][get_quad() + 8][dim]);
#pragma unroll
                for (int j = 0; j < 4; ++j) mma_half8(segment_scores[j], upper, lower, keys[4 * segment + j]);
            }
#pragma unroll
            for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] += segment_scores[i / 4][i % 4];
        }
    }

    /// Replaces `scores` with softmax weights times the value scales. Returns the rescale factors for earlier pages.
    RUNNEL_DEVICE Pair<float> update_softmax(PageScores& scores, int page, KvSlice keys, KvSlice values) {
        Pair<float> rescale;
        const int first_key = 8 * get_quad_lane();
#pragma unroll
        for (int row_half = 0; row_half < 2; ++row_half) {
            const int visible_count = visible_counts_[row_half] - page * tokens_per_page - first_key;
            const auto is_visible = [&](int key) { return key < visible_count && visible_count - key <= window_; };
            const float query_scale = queries_.scales[get_quad() + 8 * row_half];
            float max_score = max_score_[row_half];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float& score = scores[i / 2][2 * row_half + i % 2];
                score = is_visible(i) ? score * query_scale * keys.get_scale(first_key + i) : masked_score;
                max_score = max(max_score, score);
            }
            max_score = warp_reduce_max<4>(max_score);
            rescale[row_half] = expf(max_score_[row_half] - max_score);
            max_score_[row_half] = max_score;
            exp_sum_[row_half] *= rescale[row_half];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                float& score = scores[i / 2][2 * row_half + i % 2];
                const float weight = is_visible(i) ? expf(score - max_score) : 0;
                exp_sum_[row_half] += weight;
                score = weight * values.get_scale(first_key + i);
            }
        }
        return rescale;
    }

    static RUNNEL_DEVICE SplitWeights split_weights(const PageScores& weights) {
        SplitWeights result;
#pragma unroll
        for (int row_half = 0; row_half < 2; ++row_half) {
            float max_weight = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i) max_weight = max(max_weight, weights[i / 2][2 * row_half + i % 2]);
            const HalfRangeScale scale(warp_reduce_max<4>(max_weight));
            result.scales[row_half] = scale.inverse;
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                const Pair<uint32_t> split = split_into_half2(weights[j][2 * row_half] * scale.factor,
                                                              weights[j][2 * row_half + 1] * scale.factor);
                result.parts[0][row_half][j] = split[0];
                result.parts[1][row_half][j] = split[1];
            }
        }
        return result;
    }

    RUNNEL_DEVICE void accumulate_values(const SplitWeights& weights, const VectorBatch& values, int first_dim,
                                         Pair<float> rescale) {
#pragma unroll
        for (int i = 0; i < vectors_per_batch; ++i) {
            Accumulator sums{};
            mma_half8(sums, weights.parts[1][0], weights.parts[1][1], values[i]);
            mma_half8(sums, weights.parts[0][0], weights.parts[0][1], values[i]);
            Accumulator& output = output_[first_dim / 8 + i];
#pragma unroll
            for (int k = 0; k < 4; ++k) output[k] = fmaf(output[k], rescale[k / 2], sums[k] * weights.scales[k / 2]);
        }
    }

    const SplitQueries<size>& queries_;
    Pair<int> visible_counts_;
    int window_;
    int padded_size_;
    std::array<Accumulator, size / 8> output_{};
    Pair<float> max_score_{masked_score, masked_score};
    Pair<float> exp_sum_{};
};

/// One block's attention, for heads of up to `size` dimensions.
template <int size>
class BlockAttention {
public:
    /// The grid has one block per row tile and head group, and also per split if `partials` is set.
    RUNNEL_DEVICE explicit BlockAttention(const AttendArgs& args)
        : a_(args),
          split_(a_.partials != nullptr ? get_block_id() % attention_split_count : 0),
          tile_index_(a_.partials != nullptr ? get_block_id() / attention_split_count : get_block_id()),
          tile_(a_, tile_index_) {}

    RUNNEL_DEVICE void run() const {
        const int page_count = tile_.count_pages();
        const int split_count = min(ceil_div(page_count, attention_warp_count), attention_split_count);
        prefetch_first_page(page_count);
        await_inputs();
        if (split_ >= split_count) return;
        load_queries();
        const bool is_only_block = a_.partials == nullptr || split_count == 1;
        Merged merged;
#pragma unroll 1
        for (int split = split_; split < (is_only_block ? split_count : split_ + 1); ++split)
            merged.merge(attend_split(split, page_count));
        if (!is_only_block) {
            const size_t slot = size_t{1} * tile_index_ * attention_slot_count + get_merge_slot();
            Partial* const partials = reinterpret_cast<Partial*>(a_.partials) + slot * attention_split_count;
            const bool is_used = tile_.is_used(get_merge_slot());
            if (is_used) merged.write(partials[split_]);
            if (!signal_split_done(split_count) || !is_used) return;
            merged = {};
#pragma unroll 4
            for (int split = 0; split < split_count; ++split) {
                merged.merge(Merged::from_partial(partials[split], [](const float* value) { return __ldcg(value); }));
            }
        }
        write_output(merged);
    }

private:
    using Partial = AttentionPartial<size>;
    using Merged = MergedAttention<size>;

    struct Shared {
        SplitQueries<size> queries;
        Partial warps[attention_warp_count][attention_slot_count];
        bool is_last;
    };

    static RUNNEL_DEVICE int get_merge_slot() { return get_thread_id() / 8; }

    RUNNEL_DEVICE void prefetch_first_page(int page_count) const {
        const int page = split_ * attention_warp_count + get_warp_id();
        if (get_lane_id() != 0 || page < tile_.get_first_page() || page >= page_count) return;
        prefetch_range_to_l2(locate_keys(tile_.get_page(page), a_.cache, tile_.get_kv_head()).bytes,
                             static_cast<int>(a_.cache.head_bytes));
    }

    RUNNEL_DEVICE void load_queries() const {
        SplitQueries<size>& queries = get_shared_storage<Shared>().queries;
#pragma unroll 1
        for (int slot = get_warp_id(); slot < attention_slot_count; slot += attention_warp_count) {
            HeadValues query{};
            if (tile_.is_used(slot)) {
                query = read_head(a_.queries, tile_.get_row(slot), tile_.get_head(slot), a_.cache.head_size);
                const HalfRangeScale scale(find_max_magnitude(query));
#pragma unroll
                for (float& value : query) value *= scale.factor;
                if (get_lane_id() == 0)
                    queries.scales[slot] = scale.inverse / sqrtf(static_cast<float>(a_.cache.head_size));
            } else if (get_lane_id() == 0) {
                queries.scales[slot] = 0;
            }
#pragma unroll
            for (int i = 0; i < size / warp_size; ++i) {
                const Pair<uint32_t> split = split_into_half2(query[i], 0);
                queries.parts[0][slot][get_lane_id() + warp_size * i] = static_cast<uint16_t>(split[0]);
                queries.parts[1][slot][get_lane_id() + warp_size * i] = static_cast<uint16_t>(split[1]);
            }
        }
    }

    RUNNEL_DEVICE Merged attend_split(int split, int page_count) const {
        auto& shared = get_shared_storage<Shared>();
        __syncthreads();  // the queries are written and the previous split's results have been read
        const Pair<int> visible_counts{tile_.count_visible(get_quad()), tile_.count_visible(get_quad() + 8)};
        WarpAttention<size> warp(shared.queries, visible_counts, a_.window, a_.cache.head_size);
        const int first_page = tile_.get_first_page();
#pragma unroll 1
        for (int page = split * attention_warp_count + get_warp_id(); page < page_count;
             page += attention_split_count * attention_warp_count) {
            if (page < first_page) continue;
            std::byte* const bytes = tile_.get_page(page);
            warp.add_page(page, locate_keys(bytes, a_.cache, tile_.get_kv_head()),
                          locate_values(bytes, a_.cache, tile_.get_kv_head()));
        }
        warp.write(shared.warps[get_warp_id()]);
        __syncthreads();
        Merged merged;
        for (const auto& slots : shared.warps) {
            merged.merge(Merged::from_partial(slots[get_merge_slot()], [](const float* value) { return *value; }));
        }
        return merged;
    }

    /// Counts this split as done and returns whether it was the last one. The counter then wraps to zero.
    RUNNEL_DEVICE bool signal_split_done(int split_count) const {
        bool& is_last = get_shared_storage<Shared>().is_last;
        __threadfence();
        __syncthreads();
        if (get_thread_id() == 0) {
            const auto other_split_count = static_cast<unsigned>(split_count - 1);
            is_last = atomicInc(&a_.split_counters[tile_index_], other_split_count) == other_split_count;
            __threadfence();
        }
        __syncthreads();
        return is_last;
    }

    RUNNEL_DEVICE void write_output(const Merged& merged) const {
        const int slot = get_merge_slot();
        if (!tile_.is_used(slot)) return;
        float* const out = tile_.locate_output(slot);
#pragma unroll
        for (int i = 0; i < size / 8; ++i) {
            if (Merged::get_dim(i) < a_.cache.head_size) out[Merged::get_dim(i)] = merged.output[i] / merged.exp_sum;
        }
    }

    const AttendArgs& a_;
    int split_;
    int tile_index_;
    QueryTile tile_;
};

template <int size>
RUNNEL_DEVICE void attend(const AttendArgs& a) {
    BlockAttention<size>(a).run();
}

}  // namespace runnel::cuda
