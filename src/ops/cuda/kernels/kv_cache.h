#pragma once

// The layout of a KV cache page, and the QK norm and RoPE that are applied when a head is read.
//
// The head size is padded to a multiple of 32. Keys are [position][dimension] and values are [dimension][position], so
// that in both the eight elements that a lane supplies to an MMA are contiguous.

#include "ops/cuda/kernels/weight_fragment.h"

namespace runnel::cuda {

/// One lane's elements of a head: element i is dimension lane + 32 * i.
using HeadValues = std::array<float, max_head_size / warp_size>;

/// Returns a normalized, rotated, zero-padded head. Warp-wide. All loads precede the reduction to overlap latencies.
RUNNEL_DEVICE HeadValues read_head(const HeadsInput& in, int row, int head, int head_size) {
    const float* const x = in.data + size_t{1} * row * in.stride + head * head_size;
    const int pair_count = head_size / 2;
    HeadValues values{};
    float square_sum = 0;
#pragma unroll
    for (int i = 0; i < max_head_size / warp_size; ++i) {
        const int d = min(get_lane_id() + warp_size * i, head_size - 1);
        const int other = d < pair_count ? d + pair_count : d - pair_count;
        const float* const cosine = in.angles + size_t{1} * row * head_size + min(d, other);
        const float value = x[d];
        const float weight = in.norm_weight != nullptr ? in.norm_weight[d] : 1;
        const float other_value = in.angles != nullptr ? x[other] : 0;
        const float other_weight = in.norm_weight != nullptr ? in.norm_weight[other] : 1;
        const Pair<float> cos_sin{in.angles != nullptr ? *cosine : 1, in.angles != nullptr ? cosine[pair_count] : 0};
        const float rotated =
            value * weight * cos_sin[0] + other_value * other_weight * (d < pair_count ? -cos_sin[1] : cos_sin[1]);
        const bool is_in_head = get_lane_id() + warp_size * i < head_size;
        values[i] = is_in_head ? rotated : 0;
        square_sum += is_in_head ? value * value : 0;
    }
    if (in.norm_weight == nullptr) return values;
    const float scale = compute_rms_scale(warp_reduce_sum(square_sum), head_size, in.epsilon);
#pragma unroll
    for (float& value : values) value *= scale;
    return values;
}

/// All lanes of a warp must call this function.
RUNNEL_DEVICE float find_max_magnitude(const HeadValues& values) {
    return warp_reduce_max(max(max(fabsf(values[0]), fabsf(values[1])), max(fabsf(values[2]), fabsf(values[3]))));
}

/// The keys or the values of one head in one page.
struct KvSlice {
    std::byte* bytes;
    BlockType type;

    RUNNEL_DEVICE float* get_scales() const { return reinterpret_cast<float*>(bytes); }
    RUNNEL_DEVICE int8_t* get_codes() const { return reinterpret_cast<int8_t*>(get_scales() + tokens_per_page); }

    RUNNEL_DEVICE float get_scale(int slot) const { return type == BlockType::F16 ? 1 : get_scales()[slot]; }

    /// Vector i holds the eight elements at get_offset(i), or zeros if that is negative. Int8 codes are exact in F16.
    template <int count, typename GetOffset>
    RUNNEL_DEVICE std::array<Half8, count> load_vectors(const GetOffset& get_offset) const {
        std::array<Half8, count> vectors{};
        if (type == BlockType::F16) {
#pragma unroll
            for (int i = 0; i < count; ++i) {
                if (get_offset(i) >= 0) vectors[i] = load<Half8>(bytes + 2 * get_offset(i));
            }
            return vectors;
        }
#pragma unroll
        for (int i = 0; i < count; ++i) {
            const auto words =
                get_offset(i) >= 0 ? load<Vector<uint32_t, 2>>(get_codes() + get_offset(i)) : Vector<uint32_t, 2>{};
            const auto get_code = [&](int k) -> float { return static_cast<int8_t>(words[k / 4] >> 8 * (k % 4)); };
#pragma unroll
            for (int k = 0; k < 4; ++k) vectors[i][k] = pack_half2(get_code(2 * k), get_code(2 * k + 1));
        }
        return vectors;
    }

    /// Writes dimension d to element offset + d * stride. All lanes of a warp must call this function.
    RUNNEL_DEVICE void write_head(const HeadValues& values, int head_size, int slot, int offset, int stride,
                                  int* clamped_count) const {
        float inverse_scale = 0;
        if (type != BlockType::F16) {
            const float max_magnitude = find_max_magnitude(values);
            inverse_scale = max_magnitude > 1e-30F ? 127 / max_magnitude : 0;
            if (get_lane_id() == 0) get_scales()[slot] = max_magnitude / 127;
        }
#pragma unroll
        for (int i = 0; i < max_head_size / warp_size; ++i) {
            const int d = get_lane_id() + warp_size * i;
            if (d >= head_size) continue;
            if (type == BlockType::F16) {
                if (fabsf(values[i]) > max_half) atomicAdd(clamped_count, 1);
                reinterpret_cast<uint16_t*>(bytes)[offset + d * stride] =
                    static_cast<uint16_t>(pack_clamped_half2(values[i], 0));
            } else {
                get_codes()[offset + d * stride] = static_cast<int8_t>(__float2int_rn(values[i] * inverse_scale));
            }
        }
    }
};

RUNNEL_DEVICE KvSlice locate_keys(std::byte* page, const CacheLayer& cache, int head) {
    return {page + cache.key_offset + head * cache.head_bytes, cache.key_type};
}

RUNNEL_DEVICE KvSlice locate_values(std::byte* page, const CacheLayer& cache, int head) {
    return {page + cache.value_offset + head * cache.head_bytes, cache.value_type};
}

/// Runs with one warp per row and KV head.
RUNNEL_DEVICE void store_heads(const StoreKvArgs& a) {
    const int row = get_global_warp_id() / a.cache.head_count;
    const int head = get_global_warp_id() % a.cache.head_count;
    const RowMetadata meta = row < a.row_count ? a.metadata[row] : RowMetadata{.cached_length = 1};
    std::byte* const page = meta.position >= meta.cached_length ? meta.pages[meta.position / tokens_per_page] : nullptr;
    await_inputs();
    if (page == nullptr) return;
    const int slot = meta.position % tokens_per_page;
    const int head_size = a.cache.head_size;
    const HeadValues key = read_head(a.keys, row, head, head_size);
    const HeadValues value = read_head(a.values, row, head, head_size);
    locate_keys(page, a.cache, head)
        .write_head(key, head_size, slot, slot * round_up(head_size, warp_size), 1, a.clamped_count);
    locate_values(page, a.cache, head).write_head(value, head_size, slot, slot, tokens_per_page, a.clamped_count);
}

}  // namespace runnel::cuda
