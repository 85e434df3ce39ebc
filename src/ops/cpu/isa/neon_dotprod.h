#pragma once

#include "ops/cpu/isa/neon.h"

namespace runnel::cpu {

struct NeonDotprod : Neon {
    static constexpr const char* name = "neon-dotprod";
    static constexpr bool has_int32_sums = true;
    static constexpr bool has_signed_dot = true;

    static RUNNEL_INLINE Int dot_int8(Int sums, Int weights, Int x) {
        return vdotq_s32(sums, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(x));
    }

    static RUNNEL_INLINE Int widen_sums(Int sums, Int factor) { return sums * factor; }
};

}  // namespace runnel::cpu
