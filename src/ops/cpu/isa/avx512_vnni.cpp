#include "ops/cpu/isa/avx512.h"
#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

struct Avx512Vnni : Avx512 {
    static constexpr const char* name = "avx512-vnni";
    static constexpr int int8_tile_rows = 4;
    static constexpr int int16_tile_rows = 6;
    /// Ice Lake issues two dot products but one 512-bit load or store per cycle, and a wider tile needs fewer of those.
    static constexpr int paired_tile_rows = 6;
    static constexpr bool has_int32_sums = true;

    static RUNNEL_INLINE Int dot_int8(Int sums, Int weights, Int x) {
        return bit_cast_to<Int>(_mm512_dpbusd_epi32(to_native(sums), to_native(weights), to_native(x)));
    }

    static RUNNEL_INLINE Int dot_int16(Int sums, Int weights, Int x) {
        return bit_cast_to<Int>(_mm512_dpwssd_epi32(to_native(sums), to_native(weights), to_native(x)));
    }

    static RUNNEL_INLINE Int widen_sums(Int sums, Int factor) { return sums * factor; }
};

constexpr Kernels avx512_vnni_kernels = make_kernels<Avx512Vnni>();

}  // namespace runnel::cpu
