#pragma once

// Prefill attention over an F16 KV cache, with queries and softmax weights rounded to F16.
//
// A block's warps take different queries and read each page from shared memory. The rounding makes the result differ
// from that of attention.h, so this kernel is used only for batches that need not be batch-invariant.

#include "ops/cuda/kernels/query_tile.h"

namespace runnel::cuda {

/// Runs with one warp per row and head. The scale includes log2(e), so that the softmax can use exp2.
RUNNEL_DEVICE void write_f16_query(const AttendArgs& a) {
    constexpr float log2_e = 1.44269504F;
    await_inputs();
    const int head_count = a.gqa_ratio * a.cache.head_count;
    const int row = get_global_warp_id() / head_count;
    if (row >= a.row_count) return;
    const HeadValues query = read_head(a.queries, row, get_global_warp_id() % head_count, a.cache.head_size);
    const float scale = log2_e / sqrtf(static_cast<float>(a.cache.head_size));
    const int padded_size = round_up<int>(a.cache.head_size, warp_size);
    uint16_t* const out = a.f16_queries + size_t{1} * get_global_warp_id() * padded_size + get_lane_id();
#pragma unroll
    for (int i = 0; i < max_head_size / warp_size; ++i) {
        if (warp_size * i < padded_size)
            out[warp_size * i] = static_cast<uint16_t>(pack_clamped_half2(query[i] * scale, 0));
    }
}

/// One block's prefill attention, for heads of up to `size` dimensions.
template <int size>
class PrefillAttention {
public:
    RUNNEL_DEVICE explicit PrefillAttention(const AttendArgs& args)
        : a_(args), tile_(a_, get_block_id()), padded_size_(round_up<int>(a_.cache.head_size, warp_size)) {}

    RUNNEL_DEVICE void run() {
        const int first_page = tile_.get_first_page();
        const int page_count = tile_.count_pages();
        await_inputs();
        clear_padding();
        for (int page = first_page; page < first_page + stage_count - 1; ++page) start_page_copy(page, page_count);
        load_queries();
        const int min_visible_count = tile_.count_visible(get_slot(0) - get_quad());
        const int max_visible_count = tile_.count_visible(get_slot(query_count - 1) - get_quad() + 7);
#pragma unroll 1
        for (int page = first_page; page < page_count; ++page) {
            await_copies<stage_count - 2>();
            __syncthreads();
            start_page_copy(page + stage_count - 1, page_count);
            const Page& stage = get_shared_storage<Stages>()[page % stage_count];
            const int first_key = page * tokens_per_page;
            Scores scores = compute_scores(stage);
            if (first_key + tokens_per_page > min_visible_count || max_visible_count - first_key > a_.window)
                apply_mask(scores, first_key);
            accumulate(scores, stage);
        }
        write_outputs();
    }

private:
    /// Queries per lane. Each pair of queries shares an MMA.
    static constexpr int query_count = get_prefill_query_count(size) / attention_warp_count / 8;
    static constexpr int stage_count = size <= 64 ? 4 : 2;
    static constexpr int key_stride = size + 32;  // the padding avoids bank conflicts

    struct Page {
        alignas(16) uint16_t keys[tokens_per_page * key_stride];
        alignas(16) uint16_t values[size * tokens_per_page];
    };
    using Stages = std::array<Page, stage_count>;
    using Scores = std::array<PageScores, query_count / 2>;

    static RUNNEL_DEVICE int get_slot(int query) { return 8 * (get_warp_id() * query_count + query) + get_quad(); }
    static RUNNEL_DEVICE float& get_score(Scores& scores, int query, int key) {
        return scores[query / 2][key / 2][2 * (query % 2) + key % 2];
    }

    /// Zeroes the stages, because the MMAs cover all `size` dimensions, including those that no copy writes.
    RUNNEL_DEVICE void clear_padding() const {
        if (padded_size_ == size) return;
        auto* const vectors = reinterpret_cast<Half8*>(&get_shared_storage<Stages>());
        constexpr int vector_count = sizeof(Stages) / sizeof(Half8);
        for (int i = get_thread_id(); i < vector_count; i += attention_thread_count) vectors[i] = {};
        __syncthreads();
    }

    RUNNEL_DEVICE void start_page_copy(int page, int page_count) const {
        if (page < page_count) {
            Page& stage = get_shared_storage<Stages>()[page % stage_count];
            std::byte* const bytes = tile_.get_page(page);
            const auto* const keys =
                reinterpret_cast<const uint16_t*>(locate_keys(bytes, a_.cache, tile_.get_kv_head()).bytes);
            const std::byte* const values = locate_values(bytes, a_.cache, tile_.get_kv_head()).bytes;
#pragma unroll
            for (int i = 0; i < size * tokens_per_page; i += 8 * attention_thread_count) {
                const int index = i + 8 * get_thread_id();
                const int position = index / size;
                const int dim = index % size;
                if (dim < padded_size_) {
                    copy_async(&stage.keys[position * key_stride + dim], keys + position * padded_size_ + dim);
                }
                if (index < padded_size_ * tokens_per_page) copy_async(&stage.values[index], values + 2 * index);
            }
        }
        commit_copies();
    }

    RUNNEL_DEVICE void load_queries() {
#pragma unroll
        for (int query = 0; query < query_count; ++query) {
            const int slot = get_slot(query);
            const size_t index =
                size_t{1} * tile_.get_row(slot) * a_.gqa_ratio * a_.cache.head_count + tile_.get_head(slot);
            visible_counts_[query] = tile_.count_visible(slot);
            max_scores_[query] = masked_score;
#pragma unroll
            for (int segment = 0; segment < size / 32; ++segment) {
                if (!tile_.is_used(slot) || 32 * segment >= padded_size_) continue;
                queries_[query][segment] =
                    load<Half8>(a_.f16_queries + index * padded_size_ + 32 * segment + 8 * get_quad_lane());
            }
        }
    }

    RUNNEL_DEVICE Scores compute_scores(const Page& page) const {
        Scores scores{};
#pragma unroll
        for (int i = 0; i < size / 8; ++i) {
            const int segment = i / 4;
            const auto key = load<Half8>(&page.keys[get_key_index(i % 4, segment, key_stride)]);
#pragma unroll
            for (int query = 0; query < query_count; query += 2) {
                mma_half8(scores[query / 2][i % 4], queries_[query][segment], queries_[query + 1][segment], key);
            }
        }
        return scores;
    }

    /// Minus infinity is below the initial maximum, masked_score, so a masked key always gets a weight of 0.
    RUNNEL_DEVICE void apply_mask(Scores& scores, int first_key) const {
#pragma unroll
        for (int i = 0; i < 8 * query_count; ++i) {
            const int distance = visible_counts_[i / 8] - (first_key + 8 * get_quad_lane() + i % 8);
            if (distance <= 0 || distance > a_.window) get_score(scores, i / 8, i % 8) = -INFINITY;
        }
    }

    /// Updates max_scores_ only if a score exceeds its entry by max_exponent, so most pages need no rescaling.
    RUNNEL_DEVICE void update_max_scores(Scores& scores) {
        constexpr float max_exponent = 8;
        std::array<float, query_count> page_max;
        bool needs_rescale = false;
#pragma unroll
        for (int query = 0; query < query_count; ++query) {
            page_max[query] = get_score(scores, query, 0);
#pragma unroll
            for (int key = 1; key < 8; ++key) page_max[query] = max(page_max[query], get_score(scores, query, key));
            needs_rescale |= page_max[query] > max_scores_[query] + max_exponent;
        }
        if (__any_sync(full_mask, needs_rescale) == 0) return;
#pragma unroll
        for (int query = 0; query < query_count; ++query) {
            const float max_score = max(max_scores_[query], warp_reduce_max<4>(page_max[query]));
            const float factor = approximate_exp2(max_scores_[query] - max_score);
            max_scores_[query] = max_score;
            exp_sums_[query] *= factor;
#pragma unroll
            for (int i = 0; i < size / 4; ++i) outputs_[query / 2][i / 2][2 * (query % 2) + i % 2] *= factor;
        }
    }

    RUNNEL_DEVICE void accumulate(Scores& scores, const Page& page) {
        update_max_scores(scores);
        std::array<Half8, query_count> weights;
#pragma unroll
        for (int i = 0; i < 4 * query_count; ++i) {
            const int query = i / 4;
            const float first = approximate_exp2(get_score(scores, query, 2 * (i % 4)) - max_scores_[query]);
            const float second = approximate_exp2(get_score(scores, query, 2 * (i % 4) + 1) - max_scores_[query]);
            exp_sums_[query] += first + second;
            weights[query][i % 4] = pack_half2(first, second);
        }
#pragma unroll
        for (int n = 0; n < size / 8; ++n) {
            const auto value = load<Half8>(&page.values[get_value_index(n)]);
#pragma unroll
            for (int query = 0; query < query_count; query += 2) {
                mma_half8(outputs_[query / 2][n], weights[query], weights[query + 1], value);
            }
        }
    }

    RUNNEL_DEVICE void write_outputs() const {
#pragma unroll
        for (int query = 0; query < query_count; ++query) {
            const float scale = 1 / warp_reduce_sum<4>(exp_sums_[query]);
            if (!tile_.is_used(get_slot(query))) continue;
            float* const out = tile_.locate_output(get_slot(query));
#pragma unroll
            for (int n = 0; n < size / 8; ++n) {
                const int dim = 8 * n + 2 * get_quad_lane();
                const Accumulator& sums = outputs_[query / 2][n];
                if (dim >= a_.cache.head_size) continue;
                *reinterpret_cast<Vector<float, 2>*>(out + dim) = {
                    {sums[2 * (query % 2)] * scale, sums[2 * (query % 2) + 1] * scale}};
            }
        }
    }

    const AttendArgs& a_;
    QueryTile tile_;
    int padded_size_;
    std::array<std::array<Half8, size / 32>, query_count> queries_{};
    std::array<std::array<Accumulator, size / 8>, query_count / 2> outputs_{};
    std::array<int, query_count> visible_counts_{};
    std::array<float, query_count> max_scores_{};  ///< subtracted before exp2; may lag the true maximum
    std::array<float, query_count> exp_sums_{};    ///< sums over the lane's own keys
};

template <int size>
RUNNEL_DEVICE void attend_prefill(const AttendArgs& a) {
    PrefillAttention<size>(a).run();
}

}  // namespace runnel::cuda
