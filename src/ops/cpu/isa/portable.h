#pragma once

#include "ops/cpu/kernels/vectors.h"

namespace runnel::cpu {

/// Uses only the compiler's vector extensions, which compile to SSE2, Neon or scalar code.
template <int Lanes>
struct Portable : Vectors<Lanes> {
    using Float = typename Vectors<Lanes>::Float;
    using Int = typename Vectors<Lanes>::Int;

    static constexpr const char* name = "portable";
    static constexpr int register_count = 16;
    static constexpr int int8_tile_rows = 1;
    static constexpr int int16_tile_rows = 1;
    static constexpr int float_tile_rows = 4;
    static constexpr bool has_int32_sums = false;
    static constexpr bool has_signed_dot = false;
    static constexpr bool has_fast_int16 = false;

    static RUNNEL_INLINE Float fma(Float a, Float b, Float c) { return a * b + c; }

    static RUNNEL_INLINE Int dot_int8(Int sums, Int weights, Int x) {
        using Int16 = typename Vectors<Lanes>::Int16;
        using Uint16 = typename Vectors<Lanes>::Uint16;
        const auto w = bit_cast_to<Uint16>(weights);
        const auto even = bit_cast_to<Uint16>(bit_cast_to<Int16>(bit_cast_to<Uint16>(x) << 8) >> 8);
        const auto odd = bit_cast_to<Uint16>(bit_cast_to<Int16>(x) >> 8);
        return bit_cast_to<Int>(bit_cast_to<Uint16>(sums) + (w & 0xFF) * even + (w >> 8) * odd);
    }

    static RUNNEL_INLINE Int dot_int16(Int sums, Int weights, Int x) {
        return sums + (weights << 16 >> 16) * (x << 16 >> 16) + (weights >> 16) * (x >> 16);
    }

    static RUNNEL_INLINE Int widen_sums(Int sums, Int factor) {
        return ((sums << 16 >> 16) + (sums >> 16)) * (factor >> 16);
    }

    static RUNNEL_INLINE Int load_uint16(const void* source) {
        return __builtin_convertvector(load<typename VectorOf<uint16_t, Lanes>::Type>(source), Int);
    }

    static RUNNEL_INLINE Int load_int8(const void* source) {
        return __builtin_convertvector(load<typename VectorOf<int8_t, Lanes>::Type>(source), Int);
    }

    static RUNNEL_INLINE void store_int8(void* destination, Int values) {
        store(destination, __builtin_convertvector(values, typename VectorOf<int8_t, Lanes>::Type));
    }

    static RUNNEL_INLINE Float load_f16(const void* source) {
        const Int half = load_uint16(source);
        const Int magnitude = half & 0x7FFF;
        const Int normal = (magnitude << 13) + (magnitude >= 0x7C00 ? Int{} + (224 << 23) : Int{} + (112 << 23));
        const Int subnormal = bit_cast_to<Int>(__builtin_convertvector(magnitude, Float) * 0x1p-24F);
        return bit_cast_to<Float>((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
    }

    static RUNNEL_INLINE Int lookup_bytes(VectorOf<uint8_t, 16>::Type table, Int indices) {
        auto bytes = bit_cast_to<typename VectorOf<uint8_t, 4 * Lanes>::Type>(indices);
#pragma GCC unroll 1
        for (int i = 0; i < 4 * Lanes; ++i) bytes[i] = table[bytes[i]];
        return bit_cast_to<Int>(bytes);
    }
};

}  // namespace runnel::cpu
