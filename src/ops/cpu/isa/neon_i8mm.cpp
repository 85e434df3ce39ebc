#include "ops/cpu/isa/neon_dotprod.h"
#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

struct NeonI8mm : NeonDotprod {
    static constexpr const char* name = "neon-i8mm";

    /// SMMLA multiplies two rows of 8 activations by two rows of 8 weights, so two steps of `codes` are zipped into
    /// outputs 0 and 1 and outputs 2 and 3. The compiler reuses the zips for all row pairs of a tile.
    static RUNNEL_INLINE void dot_row_pair(Int& first_sums, Int& second_sums, const Int* codes, const int8_t* first,
                                           const int8_t* second, int step_count) {
        Int low = vcombine_s32(vget_low_s32(first_sums), vget_low_s32(second_sums));
        Int high = vcombine_s32(vget_high_s32(first_sums), vget_high_s32(second_sums));
#pragma GCC unroll 4
        for (int step = 0; step < step_count; step += 2) {
            const int8x16_t x = vcombine_s8(vld1_s8(first + 4 * step), vld1_s8(second + 4 * step));
            low = vmmlaq_s32(low, x, vreinterpretq_s8_s32(vzip1q_s32(codes[step], codes[step + 1])));
            high = vmmlaq_s32(high, x, vreinterpretq_s8_s32(vzip2q_s32(codes[step], codes[step + 1])));
        }
        first_sums = vcombine_s32(vget_low_s32(low), vget_low_s32(high));
        second_sums = vcombine_s32(vget_high_s32(low), vget_high_s32(high));
    }
};

constexpr Kernels neon_i8mm_kernels = make_kernels<NeonI8mm>();

}  // namespace runnel::cpu
