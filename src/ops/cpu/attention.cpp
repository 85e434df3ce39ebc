#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "ops/cpu/cpu_backend.h"
#include "ops/cpu/norms.h"

namespace runnel {
namespace {

/// Normalizes and rotates one head in place.
std::span<const float> apply_qk_norm_rope(const AttentionHeads& heads, int row, size_t head, size_t head_size) {
    const std::span<float> x = heads.rows[row].subspan(head * head_size, head_size);
    if (heads.norm != nullptr)
        cpu::apply_norm_weight(x, cpu::compute_rms_scale(x, *heads.norm), heads.norm->weight.data(), x.data());
    if (heads.angles.column_count == 0) return x;
    const size_t pair_count = head_size / 2;
    const float* const cosines = heads.angles[row].data();
    const float* const sines = cosines + pair_count;
    for (size_t j = 0; j < pair_count; ++j) {
        const float a = x[j];
        const float b = x[pair_count + j];
        x[j] = a * cosines[j] - b * sines[j];
        x[pair_count + j] = b * cosines[j] + a * sines[j];
    }
    return x;
}

/// Stores one head of one position, with value d at element get_index(d), and returns the number of clamped values. A
/// slab consists of float kernel panels, with one row per position for keys and one row per dimension for values.
template <typename GetIndex>
int store_head(std::span<const float> values, std::byte* slab, BlockType type, int slot, const GetIndex& get_index) {
    if (type == BlockType::F16) {
        auto* const halves = reinterpret_cast<Half*>(slab);
        int clamped_count = 0;
        for (size_t d = 0; d < values.size(); ++d) {
            // Infinity times the zero weight of a masked position would be NaN.
            halves[get_index(d)] = float_to_half(std::min(std::max(values[d], -max_half), max_half));
            clamped_count += std::abs(values[d]) > max_half ? 1 : 0;
        }
        return clamped_count;
    }
    float max_magnitude = 0;
    for (const float value : values) max_magnitude = std::max(max_magnitude, std::abs(value));
    const float inverse_scale = max_magnitude > 1e-30F ? 127 / max_magnitude : 0;
    reinterpret_cast<float*>(slab)[slot] = max_magnitude / 127;
    auto* const codes = reinterpret_cast<int8_t*>(slab + sizeof(float) * tokens_per_page);
    for (size_t d = 0; d < values.size(); ++d)
        codes[get_index(d)] = static_cast<int8_t>(std::lrint(values[d] * inverse_scale));
    return 0;
}

}  // namespace

void CpuBackend::store_kv(AttentionHeads keys, ConstRows values, const KvLayer& layer,
                          std::span<const SequenceSlice> slices) {
    const size_t head_size = layer.get_head_size();
    const size_t rows_per_panel = kernels_.rows_per_panel;  // a power of two
    for_each_row(layer.get_head_count(), 32 * values.row_count * layer.get_head_size(), [&](int head) {
        const KvSlab key_slab = layer.get_key_slab(head);
        const KvSlab value_slab = layer.get_value_slab(head);
        int64_t clamped_count = 0;
        for (const SequenceSlice& slice : slices) {
            for (int i = std::max(slice.cached_token_count - slice.position, 0); i < slice.row_count; ++i) {
                std::byte* const page = slice.page_table[(slice.position + i) / tokens_per_page];
                const int slot = (slice.position + i) % tokens_per_page;
                const size_t lane = slot % rows_per_panel;
                clamped_count += store_head(apply_qk_norm_rope(keys, slice.first_row + i, head, head_size),
                                            page + key_slab.offset, key_slab.type, slot, [&](size_t d) {
                                                return (slot - lane) * head_size + d * rows_per_panel + lane;
                                            });
                const std::span<const float> value = values[slice.first_row + i].subspan(head * head_size, head_size);
                clamped_count += store_head(value, page + value_slab.offset, value_slab.type, slot, [&](size_t d) {
                    return (d & -rows_per_panel) * tokens_per_page + slot * rows_per_panel + (d & (rows_per_panel - 1));
                });
            }
        }
        if (clamped_count > 0) clamped_value_count_ += clamped_count;
    });
}

void CpuBackend::compute_attention(AttentionHeads queries, const KvLayer& layer, std::span<const SequenceSlice> slices,
                                   AttentionMask mask, Rows out) {
    const int head_size = layer.get_head_size();
    if (queries.norm != nullptr || queries.angles.column_count > 0) {
        for_each_row(out.row_count, out.column_count, [&](int row) {
            for (int head = 0; head < out.column_count / head_size; ++head)
                apply_qk_norm_rope(queries, row, head, head_size);
        });
    }
    const int gqa_ratio = out.column_count / head_size / layer.get_head_count();
    const int heads_per_tile = std::min(gqa_ratio, cpu::max_attention_queries);
    const int rows_per_tile = cpu::max_attention_queries / heads_per_tile;
    attention_tiles_.clear();
    for (const SequenceSlice& slice : slices) {
        const int key_count =
            slice.attended_token_count > 0 ? slice.attended_token_count : slice.position + slice.row_count;
        // Rows after the last key all attend to the same keys, so they get separate, non-causal tiles.
        const int causal_row_count = mask.is_causal ? std::min(key_count - slice.position, slice.row_count) : 0;
        for (int head = 0; head < layer.get_head_count() * gqa_ratio;) {
            const int head_count = std::min(heads_per_tile, gqa_ratio - head % gqa_ratio);
            for (int first = 0; first < slice.row_count; first += attention_tiles_.back().row_count) {
                const bool is_causal = first < causal_row_count;
                attention_tiles_.push_back(
                    {.queries = &queries.rows[slice.first_row + first][head * head_size],
                     .out = &out[slice.first_row + first][head * head_size],
                     .stride = out.column_count,
                     .row_count = std::min(rows_per_tile, (is_causal ? causal_row_count : slice.row_count) - first),
                     .head_count = head_count,
                     .visible_key_count = is_causal ? slice.position + first + 1 : key_count,
                     .is_causal = is_causal,
                     .window_size = mask.window_size,
                     .page_table = slice.page_table,
                     .keys = layer.get_key_slab(head / gqa_ratio),
                     .values = layer.get_value_slab(head / gqa_ratio),
                     .head_size = head_size});
            }
            head += head_count;
        }
    }
    attention_.attend_tiles(attention_tiles_);
}

}  // namespace runnel
