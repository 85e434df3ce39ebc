#pragma once

#include <immintrin.h>

#include "ops/cpu/kernels/vectors.h"

namespace runnel::cpu {

struct Avx512 : Vectors<16> {
    static constexpr const char* name = "avx512";
    static constexpr int register_count = 32;
    static constexpr int l2_budget_bytes = 768 << 10;  ///< of at least 1 MiB, except on Intel's client processors
    static constexpr int int8_tile_rows = 2;
    static constexpr int int16_tile_rows = 4;
    static constexpr int float_tile_rows = 12;
    static constexpr bool has_int32_sums = false;
    static constexpr bool has_signed_dot = false;
    static constexpr bool has_fast_int16 = true;

    static RUNNEL_INLINE __m512i to_native(Int value) { return bit_cast_to<__m512i>(value); }

    static RUNNEL_INLINE Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }

    static RUNNEL_INLINE uint32_t get_sign_bits(Int value) { return _mm512_movepi32_mask(to_native(value)); }

    static RUNNEL_INLINE Int dot_int8(Int sums, Int weights, Int x) {
        __m512i result = _mm512_add_epi16(to_native(sums), _mm512_maddubs_epi16(to_native(weights), to_native(x)));
        asm("" : "+v"(result));  // stops the compiler from hoisting and spilling all the multiplications
        return bit_cast_to<Int>(result);
    }

    static RUNNEL_INLINE Int dot_int16(Int sums, Int weights, Int x) {
        __m512i result = _mm512_add_epi32(to_native(sums), _mm512_madd_epi16(to_native(weights), to_native(x)));
        asm("" : "+v"(result));
        return bit_cast_to<Int>(result);
    }

    static RUNNEL_INLINE Int widen_sums(Int sums, Int factor) {
        return bit_cast_to<Int>(_mm512_madd_epi16(to_native(sums), to_native(factor)));
    }

    static RUNNEL_INLINE Float load_f16(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }

    static RUNNEL_INLINE Int load_uint16(const void* source) {
        return bit_cast_to<Int>(_mm512_cvtepu16_epi32(load<__m256i>(source)));
    }

    static RUNNEL_INLINE Int load_int8(const void* source) {
        return bit_cast_to<Int>(_mm512_cvtepi8_epi32(load<__m128i>(source)));
    }

    static RUNNEL_INLINE void store_int8(void* destination, Int values) {
        store(destination, _mm512_cvtepi32_epi8(to_native(values)));
    }

    static RUNNEL_INLINE Int lookup_bytes(VectorOf<uint8_t, 16>::Type table, Int indices) {
        const __m512i tables = _mm512_broadcast_i32x4(bit_cast_to<__m128i>(table));
        return bit_cast_to<Int>(_mm512_shuffle_epi8(tables, to_native(indices)));
    }
};

}  // namespace runnel::cpu
