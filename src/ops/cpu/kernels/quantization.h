#pragma once

// Quantizes activations and 16-bit weights for the integer matmul. Each `values` parameter is a group of 32 floats.

#include "ops/cpu/kernels/float_matmul.h"
#include "ops/cpu/kernels/vectors.h"
#include "ops/cpu/packing.h"

namespace runnel::cpu {

template <typename Isa>
RUNNEL_INLINE float compute_abs_max(const float* values) {
    using Float = typename Isa::Float;
    Float magnitudes{};
    for (int i = 0; i < group_size; i += Isa::lane_count) {
        magnitudes = select_max(magnitudes, bit_cast_to<Float>(load<typename Isa::Int>(values + i) & 0x7FFFFFFF));
    }
    return reduce_max<Isa>(magnitudes);
}

/// Returns NaN if any value is not finite.
template <typename Isa>
RUNNEL_INLINE float compute_l2_norm(const float* values, float abs_max) {
    using Float = typename Isa::Float;
    const float inverse_scale = abs_max > 1e-30F ? 1 / abs_max : 0;  // keeps the squares in range
    Float squares{};
    for (int i = 0; i < group_size; i += Isa::lane_count) {
        const Float scaled = load<Float>(values + i) * inverse_scale;
        squares = Isa::fma(scaled, scaled, squares);
    }
    return abs_max * __builtin_sqrtf(reduce_sum<Isa>(squares));
}

/// Returns the smallest power of two >= `min_scale`. Such a scale quantizes its multiples exactly, and these include
/// most weights that were trained in BF16.
template <typename Isa>
RUNNEL_INLINE float round_up_scale(float min_scale) {
    return bit_cast_to<float>((bit_cast_to<uint32_t>(select_max(min_scale, 1e-30F)) + 0x7FFFFF) & 0x7F800000);
}

/// Stores round(values * factor) in get_int16_index() order.
template <typename Isa>
RUNNEL_INLINE void store_int16(const float* values, float factor, int16_t* codes) {
    using Int16x8 = VectorOf<int16_t, 8>::Type;
    int16_t in_order[group_size];
    for (int i = 0; i < group_size; i += Isa::lane_count) {
        const auto shifted =
            Isa::fma(load<typename Isa::Float>(values + i), splat<Isa>(factor), splat<Isa>(rounding_shift));
        store(in_order + i, __builtin_convertvector(bit_cast_to<typename Isa::Int>(shifted),
                                                    typename VectorOf<int16_t, Isa::lane_count>::Type));
    }
    for (int i = 0; i < group_size; i += 8) {
        const auto chunk = load<Int16x8>(in_order + i);
        store(codes + i, Int16x8{chunk[0], chunk[2], chunk[1], chunk[3], chunk[4], chunk[6], chunk[5], chunk[7]});
    }
}

template <typename Isa>
RUNNEL_INLINE void pack_group(const float* values, Int8Group& out) {
    using Float = typename Isa::Float;
    using Int = typename Isa::Int;
    const float abs_max = compute_abs_max<Isa>(values);
    const Float inverse_scale = splat<Isa>(abs_max > 1e-30F ? 127 / abs_max : 0);
    out.scale = abs_max * (1.0F / 127);
    int total = 0;
    for (int half = 0; half < 2; ++half) {
        Int sums{};
        for (int i = 16 * half; i < 16 * half + 16; i += Isa::lane_count) {
            const Float shifted = Isa::fma(load<Float>(values + i), inverse_scale, splat<Isa>(rounding_shift));
            const Int codes = bit_cast_to<Int>(bit_cast_to<typename Isa::Word>(shifted) << 24) >> 24;
            Isa::store_int8(out.codes + i, codes);
            sums += codes;
        }
        const auto lane_sums = reduce_to_four_lanes<int32_t>(sums, [](auto a, auto b) { return a + b; });
        const int low = lane_sums[0] + lane_sums[1];  // the codes that dot_int8() adds into the low half of a lane
        const int high = lane_sums[2] + lane_sums[3];
        out.half_bias[half] = Isa::has_int32_sums ? -32 * (low + high) : (-32 * low & 0xFFFF) | -32 * high << 16;
        total += low + high;
    }
    out.minus_8_sum = out.scale * static_cast<float>(-8 * total);
}

template <typename Isa>
RUNNEL_INLINE void pack_group(const float* values, Int16Group& out) {
    const float l2_norm = compute_l2_norm<Isa>(values, compute_abs_max<Isa>(values));
    out.scale = l2_norm <= __FLT_MAX__ ? round_up_scale<Isa>(l2_norm * (1 / max_int16_input_norm)) : __builtin_nanf("");
    store_int16<Isa>(values, 1 / out.scale, out.codes);
}

template <typename Isa>
void pack_input(InputFormat format, const float* values, int group_count, void* groups, int group_stride) {
    for (ptrdiff_t g = 0; g < group_count; ++g, values += group_size) {
        if (format == InputFormat::Int8) {
            pack_group<Isa>(values, static_cast<Int8Group*>(groups)[g * group_stride]);
        } else if (format == InputFormat::Int16) {
            pack_group<Isa>(values, static_cast<Int16Group*>(groups)[g * group_stride]);
        } else {
            __builtin_memcpy(static_cast<float*>(groups) + g * group_stride * group_size, values,
                             sizeof(float) * group_size);
        }
    }
}

template <typename Isa>
float quantize_row_int16(BlockType type, int16_t* row, int group_count) {
    float values[group_size];
    const auto read_group = [&](int g) {
        for (int i = 0; i < group_size; i += Isa::lane_count) {
            const auto* const source = reinterpret_cast<const std::byte*>(row + g * group_size + i);
            store(values + i, type == BlockType::F16 ? load_floats<Isa, BlockType::F16>(source)
                                                     : load_floats<Isa, BlockType::BF16>(source));
        }
    };
    float min_scale = 0;
    for (int g = 0; g < group_count; ++g) {
        read_group(g);
        const float abs_max = compute_abs_max<Isa>(values);
        const float l2_norm = compute_l2_norm<Isa>(values, abs_max);
        if (!(l2_norm <= __FLT_MAX__)) return __builtin_nanf("");
        min_scale = select_max(min_scale, select_max(abs_max * (1.0F / 32767), l2_norm * (1 / max_int16_weight_norm)));
    }
    const float scale = round_up_scale<Isa>(min_scale);
    for (int g = 0; g < group_count; ++g) {
        read_group(g);
        store_int16<Isa>(values, 1 / scale, row + g * group_size);
    }
    return scale;
}

}  // namespace runnel::cpu
