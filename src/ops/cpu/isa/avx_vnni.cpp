#include "ops/cpu/isa/avx2.h"
#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

struct AvxVnni : Avx2 {
    static constexpr const char* name = "avx-vnni";
    static constexpr bool has_int32_sums = true;

    static RUNNEL_INLINE Int dot_int8(Int sums, Int weights, Int x) {
        return bit_cast_to<Int>(_mm256_dpbusd_avx_epi32(to_native(sums), to_native(weights), to_native(x)));
    }

    static RUNNEL_INLINE Int dot_int16(Int sums, Int weights, Int x) {
        return bit_cast_to<Int>(_mm256_dpwssd_avx_epi32(to_native(sums), to_native(weights), to_native(x)));
    }

    static RUNNEL_INLINE Int widen_sums(Int sums, Int factor) { return sums * factor; }
};

constexpr Kernels avx_vnni_kernels = make_kernels<AvxVnni>();

}  // namespace runnel::cpu
