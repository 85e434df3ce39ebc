#pragma once

#include <arm_neon.h>

#include "ops/cpu/isa/portable.h"

namespace runnel::cpu {

/// The baseline instruction set of 64-bit Arm processors.
struct Neon : Portable<4> {
    static constexpr const char* name = "neon";
    static constexpr int register_count = 32;
    static constexpr int int8_tile_rows = 4;
    static constexpr int int16_tile_rows = 4;
    static constexpr int float_tile_rows = 12;

    static RUNNEL_INLINE Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }

    /// Without has_int32_sums a weight is at most 127, so the signed multiplication is exact.
    static RUNNEL_INLINE Int dot_int8(Int sums, Int weights, Int x) {
        const int8x16_t weight_bytes = vreinterpretq_s8_s32(weights);
        const int8x16_t x_bytes = vreinterpretq_s8_s32(x);
        const int16x8_t pairs =
            vpaddq_s16(vmull_s8(vget_low_s8(weight_bytes), vget_low_s8(x_bytes)), vmull_high_s8(weight_bytes, x_bytes));
        return vreinterpretq_s32_u16(vaddq_u16(vreinterpretq_u16_s32(sums), vreinterpretq_u16_s16(pairs)));
    }

    static RUNNEL_INLINE Int dot_int16(Int sums, Int weights, Int x) {
        const int16x8_t weights_int16 = vreinterpretq_s16_s32(weights);
        const int16x8_t x_int16 = vreinterpretq_s16_s32(x);
        return sums + vpaddq_s32(vmull_s16(vget_low_s16(weights_int16), vget_low_s16(x_int16)),
                                 vmull_high_s16(weights_int16, x_int16));
    }

    static RUNNEL_INLINE Int widen_sums(Int sums, Int factor) {
        return vpaddlq_s16(vreinterpretq_s16_s32(sums)) * (factor >> 16);
    }

    static RUNNEL_INLINE Float load_f16(const void* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }

    static RUNNEL_INLINE Int lookup_bytes(VectorOf<uint8_t, 16>::Type table, Int indices) {
        return vreinterpretq_s32_u8(vqtbl1q_u8(table, vreinterpretq_u8_s32(indices)));
    }
};

}  // namespace runnel::cpu
