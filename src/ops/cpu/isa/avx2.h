#pragma once

#include <immintrin.h>

#include "ops/cpu/kernels/vectors.h"

namespace runnel::cpu {

struct Avx2 : Vectors<8> {
    static constexpr const char* name = "avx2";
    static constexpr int register_count = 16;
    static constexpr int int8_tile_rows = 4;
    static constexpr int int16_tile_rows = 6;
    static constexpr int float_tile_rows = 6;
    static constexpr bool has_int32_sums = false;
    static constexpr bool has_signed_dot = false;
    static constexpr bool has_fast_int16 = true;

    static RUNNEL_INLINE __m256i to_native(Int value) { return bit_cast_to<__m256i>(value); }

    static RUNNEL_INLINE Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }

    static RUNNEL_INLINE uint32_t get_sign_bits(Int value) { return _mm256_movemask_ps(bit_cast_to<__m256>(value)); }

    static RUNNEL_INLINE Int dot_int8(Int sums, Int weights, Int x) {
        __m256i result = _mm256_add_epi16(to_native(sums), _mm256_maddubs_epi16(to_native(weights), to_native(x)));
        asm("" : "+x"(result));  // stops the compiler from hoisting and spilling all the multiplications
        return bit_cast_to<Int>(result);
    }

    static RUNNEL_INLINE Int dot_int16(Int sums, Int weights, Int x) {
        __m256i result = _mm256_add_epi32(to_native(sums), _mm256_madd_epi16(to_native(weights), to_native(x)));
        asm("" : "+x"(result));
        return bit_cast_to<Int>(result);
    }

    static RUNNEL_INLINE Int widen_sums(Int sums, Int factor) {
        return bit_cast_to<Int>(_mm256_madd_epi16(to_native(sums), to_native(factor)));
    }

    static RUNNEL_INLINE Float load_f16(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

    static RUNNEL_INLINE Int load_uint16(const void* source) {
        return bit_cast_to<Int>(_mm256_cvtepu16_epi32(load<__m128i>(source)));
    }

    static RUNNEL_INLINE Int load_int8(const void* source) {
        return bit_cast_to<Int>(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(source))));
    }

    static RUNNEL_INLINE void store_int8(void* destination, Int values) {
        const __m128i packed =
            _mm_packs_epi32(_mm256_castsi256_si128(to_native(values)), _mm256_extracti128_si256(to_native(values), 1));
        _mm_storel_epi64(static_cast<__m128i*>(destination), _mm_packs_epi16(packed, packed));
    }

    static RUNNEL_INLINE Int lookup_bytes(VectorOf<uint8_t, 16>::Type table, Int indices) {
        return bit_cast_to<Int>(
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bit_cast_to<__m128i>(table)), to_native(indices)));
    }
};

}  // namespace runnel::cpu
