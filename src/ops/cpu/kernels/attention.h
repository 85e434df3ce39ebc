#pragma once

// Attention with an online softmax. Keys are processed in blocks at fixed absolute positions, and a masked key adds
// exactly zero, so a query's result does not depend on the other queries in its tile.

#include "base/arithmetic.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/kernels/elementwise.h"
#include "ops/cpu/kernels/float_matmul.h"

namespace runnel::cpu {

template <typename Isa>
class TileAttention {
public:
    static void attend_tile(const AttentionTile& tile) {
        PartialAttention merged[max_attention_queries];
        PartialAttention next[max_attention_queries];
        TileAttention attention(tile);
        for (int split = 0; split < tile.split_count; ++split) {
            attention.compute_split(split, split == 0 ? merged : next);
            if (split > 0) merge_partials(tile, merged, next);
        }
        write_output(tile, merged);
    }

    static void attend_split(const AttentionTile& tile, int split, PartialAttention* partials) {
        TileAttention(tile).compute_split(split, partials + split * tile.row_count * tile.head_count);
    }

    static void merge_splits(const AttentionTile& tile, PartialAttention* partials) {
        for (int split = 1; split < tile.split_count; ++split)
            merge_partials(tile, partials, partials + split * tile.row_count * tile.head_count);
        write_output(tile, partials);
    }

private:
    using Float = typename Isa::Float;
    static constexpr int keys_per_block = 4 * tokens_per_page;
    static constexpr int rows_per_panel = Isa::rows_per_panel;
    static constexpr float masked_score = -__builtin_inff();

    explicit TileAttention(const AttentionTile& tile)
        : tile_(tile),
          query_count_(tile.row_count * tile.head_count),
          key_count_(count_visible_keys(query_count_ - 1)) {
        const float scale = 1 / __builtin_sqrtf(static_cast<float>(tile.head_size));
        for (int q = 0; q < query_count_; ++q) {
            const float* const query = tile.queries + get_query_offset(tile, q);
            for (int d = 0; d < tile.head_size; ++d) queries_[q][d] = query[d] * scale;
        }
    }

    /// `split` is relative to the tile's first_split.
    void compute_split(int split, PartialAttention* partials) {
        partials_ = partials;
        for (int q = 0; q < query_count_; ++q) {
            __builtin_memset(partials[q].output, 0, sizeof(float) * round_up(tile_.head_size, rows_per_panel));
            partials[q].max_score = -__FLT_MAX__;  // finite, so that a fully masked block causes no NaN
            weight_sums_[q] = Float{};
        }
        const int first_key = (tile_.first_split + split) * keys_per_split;
        for (int block_start = select_max(first_key, get_first_key(0) / keys_per_block * keys_per_block);
             block_start < key_count_ && block_start < first_key + keys_per_split; block_start += keys_per_block) {
            for_each_float_tile<Isa>(
                query_count_, [&](int first_query, auto count) { add_block<count.value>(first_query, block_start); });
        }
        for (int q = 0; q < query_count_; ++q) partials[q].weight_sum = reduce_sum<Isa>(weight_sums_[q]);
    }

    /// A partial result without visible keys is scaled by exactly 0, and the other by exactly 1.
    static void merge_partials(const AttentionTile& tile, PartialAttention* merged, const PartialAttention* next) {
        for (int q = 0; q < tile.row_count * tile.head_count; ++q, ++merged, ++next) {
            const float max_score = select_max(merged->max_score, next->max_score);
            const Float merged_scale = compute_exp<Isa>(splat<Isa>(merged->max_score - max_score));
            const Float next_scale = compute_exp<Isa>(splat<Isa>(next->max_score - max_score));
            for (int d = 0; d < tile.head_size; d += Isa::lane_count) {
                store(merged->output + d,
                      load<Float>(merged->output + d) * merged_scale + load<Float>(next->output + d) * next_scale);
            }
            merged->weight_sum = merged->weight_sum * merged_scale[0] + next->weight_sum * next_scale[0];
            merged->max_score = max_score;
        }
    }

    static void write_output(const AttentionTile& tile, const PartialAttention* merged) {
        for (int q = 0; q < tile.row_count * tile.head_count; ++q) {
            const float inverse_sum = 1 / merged[q].weight_sum;
            float* const out = tile.out + get_query_offset(tile, q);
            for (int d = 0; d < tile.head_size; ++d) out[d] = merged[q].output[d] * inverse_sum;
        }
    }

    static int get_query_offset(const AttentionTile& tile, int query) {
        return query / tile.head_count * tile.stride + query % tile.head_count * tile.head_size;
    }
    int count_visible_keys(int query) const {
        return tile_.visible_key_count + (tile_.is_causal ? query / tile_.head_count : 0);
    }
    int get_first_key(int query) const { return select_max(count_visible_keys(query) - tile_.window_size, 0); }
    const std::byte* get_slab(const KvSlab& slab, int key) const {
        return tile_.page_table[key / tokens_per_page] + slab.offset;
    }

    template <BlockType Type>
    static const std::byte* get_panels(const std::byte* data) {
        return data + (Type == BlockType::Q8_0 ? sizeof(float) * tokens_per_page : 0);
    }

    /// Returns a cursor at the same panel of the next key block, or of the current block if that is the last.
    template <BlockType Type>
    PrefetchCursor get_prefetch_cursor(const KvSlab& slab, int key, size_t offset) const {
        const int next = key + keys_per_block < key_count_ ? key + keys_per_block : key;
        return {get_panels<Type>(get_slab(slab, next)), offset, rows_per_panel * element_bytes<Type>};
    }

    template <int Rows>
    void add_block(int first_query, int block_start) {
        const int first_key = select_max(block_start, get_first_key(first_query) / tokens_per_page * tokens_per_page);
        const int end = count_visible_keys(first_query + Rows - 1);
        const int key_count = (end < block_start + keys_per_block ? end : block_start + keys_per_block) - first_key;
        if (key_count <= 0) return;
        const bool has_int8_values = tile_.values.type == BlockType::Q8_0;
        if (tile_.keys.type == BlockType::Q8_0) {
            compute_scores<BlockType::Q8_0, Rows>(first_query, first_key, key_count);
        } else {
            compute_scores<BlockType::F16, Rows>(first_query, first_key, key_count);
        }
        for (int r = 0; r < Rows; ++r) update_softmax(r, first_query + r, first_key, key_count);
        if (has_int8_values) {
            for (int r = 0; r < Rows; ++r) apply_scales(tile_.values, r, first_key, key_count);
            accumulate_values<BlockType::Q8_0, Rows>(first_query, first_key, key_count);
        } else {
            accumulate_values<BlockType::F16, Rows>(first_query, first_key, key_count);
        }
    }

    template <BlockType Type, int Rows>
    __attribute__((noinline)) void compute_scores(int first_query, int first_key, int key_count) {
        for (int key = 0; key < key_count; key += rows_per_panel) {
            const size_t offset = size_t{element_bytes<Type>} * (key % tokens_per_page) * tile_.head_size;
            PrefetchCursor cursor = get_prefetch_cursor<Type>(tile_.keys, first_key + key, offset);
            Float sums[Rows][2] = {};
            accumulate_columns<Isa, Type, max_head_size>(
                get_panels<Type>(get_slab(tile_.keys, first_key + key)) + offset, queries_[first_query],
                tile_.head_size, sums, cursor);
#pragma GCC unroll 16
            for (int r = 0; r < Rows; ++r) {
                store(scores_[r] + key, sums[r][0]);
                store(scores_[r] + key + Isa::lane_count, sums[r][1]);
            }
        }
        if constexpr (Type == BlockType::Q8_0) {
            for (int r = 0; r < Rows; ++r) apply_scales(tile_.keys, r, first_key, key_count);
        }
    }

    __attribute__((noinline)) void apply_scales(const KvSlab& slab, int row, int first_key, int key_count) {
        for (int key = 0; key < key_count; key += Isa::lane_count) {
            const auto scales = load<Float>(get_slab(slab, first_key + key) + sizeof(float) * (key % tokens_per_page));
            store(scores_[row] + key, load<Float>(scores_[row] + key) * scales);
        }
    }

    /// Converts a row of scores to softmax weights relative to the query's running maximum.
    __attribute__((noinline)) void update_softmax(int row, int query, int first_key, int key_count) {
        float* const scores = scores_[row];
        const int padded_end = round_up(key_count, Isa::lane_count);
        for (int key = 0; key < padded_end && first_key + key < get_first_key(query); ++key) scores[key] = masked_score;
        for (int key = select_max(count_visible_keys(query) - first_key, 0); key < padded_end; ++key)
            scores[key] = masked_score;
        Float lane_maxima = splat<Isa>(partials_[query].max_score);
        for (int key = 0; key < key_count; key += Isa::lane_count)
            lane_maxima = select_max(lane_maxima, load<Float>(scores + key));
        const float max_score = reduce_max<Isa>(lane_maxima);
        const Float rescale = compute_exp<Isa>(splat<Isa>(partials_[query].max_score - max_score));
        Float weight_sum = weight_sums_[query] * rescale;
        for (int key = 0; key < key_count; key += Isa::lane_count) {
            const Float weights = compute_exp<Isa>(load<Float>(scores + key) - max_score);
            store(scores + key, weights);
            weight_sum += weights;
        }
        weight_sums_[query] = weight_sum;
        partials_[query].max_score = max_score;
        rescales_[row] = rescale[0];
    }

    template <BlockType Type, int Rows>
    __attribute__((noinline)) void accumulate_values(int first_query, int first_key, int key_count) {
        for (int d = 0; d < tile_.head_size; d += rows_per_panel) {
            const size_t offset = size_t{element_bytes<Type>} * d * tokens_per_page;
            Float sums[Rows][2];
#pragma GCC unroll 16
            for (int r = 0; r < Rows; ++r) {
                sums[r][0] = load<Float>(partials_[first_query + r].output + d) * rescales_[r];
                sums[r][1] = load<Float>(partials_[first_query + r].output + d + Isa::lane_count) * rescales_[r];
            }
            for (int key = 0; key < key_count; key += tokens_per_page) {
                PrefetchCursor cursor = get_prefetch_cursor<Type>(tile_.values, first_key + key, offset);
                accumulate_columns<Isa, Type, keys_per_block>(
                    get_panels<Type>(get_slab(tile_.values, first_key + key)) + offset, scores_[0] + key,
                    key_count - key < tokens_per_page ? key_count - key : tokens_per_page, sums, cursor);
            }
#pragma GCC unroll 16
            for (int r = 0; r < Rows; ++r) {
                store(partials_[first_query + r].output + d, sums[r][0]);
                store(partials_[first_query + r].output + d + Isa::lane_count, sums[r][1]);
            }
        }
    }

    const AttentionTile& tile_;
    int query_count_;
    int key_count_;
    // Indexed by query of the attention tile:
    alignas(64) float queries_[max_attention_queries][max_head_size];
    PartialAttention* partials_ = nullptr;
    Float weight_sums_[max_attention_queries];  // one partial sum per lane
    // Indexed by query of the register tile:
    alignas(64) float scores_[Isa::float_tile_rows][keys_per_block];
    float rescales_[Isa::float_tile_rows];
};

}  // namespace runnel::cpu
