#pragma once

// The interface that kernels require of an instruction set. `Isa` derives from Vectors<lane_count> and provides:
//
// - name: the value for RUNNEL_ISA and messages
// - register_count: the number of vector registers
// - int8_tile_rows, int16_tile_rows, float_tile_rows: activation rows that fit in registers with two weight vectors
// - paired_tile_rows, optional: activation rows that fit in registers with the four weight vectors of two output tiles
// - has_int32_sums: dot_int8() adds four products into 32 bits; if false, two into each 16-bit half, wrapping
// - has_signed_dot: dot_int8() takes signed weights; if false, unsigned
// - has_fast_int16: dot_int16() computes more products per cycle than fma()
// - fma(a, b, c): a * b + c
// - dot_int8(sums, weights, x): adds the products of each lane's four bytes to `sums`; `x` is signed
// - dot_int16(sums, weights, x): adds the products of each lane's two int16 values to `sums`
// - dot_row_pair(...), optional: several dot_int8() steps for two rows at once
// - widen_sums(sums, factor): each lane's total times a factor from GroupWeights::expand_factor()
// - get_sign_bits(value), optional: bit i is the sign of lane i
// - load_f16, load_uint16, load_int8: load one value per lane
// - store_int8: stores the low byte of each lane
// - lookup_bytes(table, indices): replaces each byte of `indices` with that entry of a 16-byte table
//
// Kernels may call only inline functions that are always inlined or are templates over `Isa`. Otherwise the linker
// could keep a copy compiled with one instruction set's flags for all instruction sets.

#include <cstddef>
#include <cstdint>

#define RUNNEL_INLINE inline __attribute__((always_inline))

namespace runnel::cpu {

template <typename Value, int Lanes>
struct VectorOf {
    using Type [[gnu::vector_size(Lanes * sizeof(Value))]] = Value;
};

template <int Lanes>
struct Vectors {
    static constexpr int lane_count = Lanes;
    static constexpr int rows_per_panel = 2 * Lanes;
    static constexpr int paired_tile_rows = 0;
    static constexpr int l2_budget_bytes = 400 << 10;  ///< of Zen 3's 512 KiB
    using Float = typename VectorOf<float, Lanes>::Type;
    using Int = typename VectorOf<int32_t, Lanes>::Type;
    using Word = typename VectorOf<uint32_t, Lanes>::Type;
    using Int16 = typename VectorOf<int16_t, 2 * Lanes>::Type;
    using Uint16 = typename VectorOf<uint16_t, 2 * Lanes>::Type;
};

template <typename Vector>
RUNNEL_INLINE Vector load(const void* source) {
    Vector vector;
    __builtin_memcpy(&vector, source, sizeof vector);
    return vector;
}

template <typename Vector>
RUNNEL_INLINE void store(void* destination, Vector vector) {
    __builtin_memcpy(destination, &vector, sizeof vector);
}

template <typename To, typename From>
RUNNEL_INLINE To bit_cast_to(From value) {
    return __builtin_bit_cast(To, value);
}

template <typename Isa>
RUNNEL_INLINE typename Isa::Float splat(float value) {
    return value - typename Isa::Float{};  // unlike adding zero, this preserves -0 and so compiles to nothing
}

template <typename Isa>
RUNNEL_INLINE typename Isa::Int splat_word(const void* source) {
    return load<int32_t>(source) + typename Isa::Int{};
}

template <typename Isa>
RUNNEL_INLINE typename Isa::Float to_float(typename Isa::Int value) {
    return __builtin_convertvector(value, typename Isa::Float);
}

template <typename Vector>
RUNNEL_INLINE Vector select_max(Vector a, Vector b) {
    return a > b ? a : b;
}

/// Combines the two halves of a vector until four lanes are left.
template <typename Value, typename Vector, typename Combine>
RUNNEL_INLINE auto reduce_to_four_lanes(Vector vector, Combine combine) {
    constexpr int lane_count = sizeof(Vector) / sizeof(Value);
    if constexpr (lane_count == 4) {
        return vector;
    } else {
        struct Halves {
            typename VectorOf<Value, lane_count / 2>::Type low, high;
        };
        const auto halves = bit_cast_to<Halves>(vector);
        return reduce_to_four_lanes<Value>(combine(halves.low, halves.high), combine);
    }
}

template <typename Isa>
RUNNEL_INLINE float reduce_max(typename Isa::Float vector) {
    const auto folded = reduce_to_four_lanes<float>(vector, [](auto a, auto b) { return select_max(a, b); });
    return select_max(select_max(folded[0], folded[2]), select_max(folded[1], folded[3]));
}

template <typename Isa>
RUNNEL_INLINE float reduce_sum(typename Isa::Float vector) {
    const auto folded = reduce_to_four_lanes<float>(vector, [](auto a, auto b) { return a + b; });
    return (folded[0] + folded[2]) + (folded[1] + folded[3]);
}

/// Adding this constant to a float of magnitude below 2^22 rounds it to an integer, held in the low mantissa bits.
constexpr float rounding_shift = 0x1.8p23F;

template <int N>
struct Constant {
    static constexpr int value = N;
};

/// Calls body(Constant<min(count, Max)>) for a `count` of at least 1.
template <int Max, typename Body>
RUNNEL_INLINE void dispatch_constant(int count, const Body& body) {
    if constexpr (Max > 1) {
        if (count < Max) return dispatch_constant<Max - 1>(count, body);
    }
    body(Constant<Max>{});
}

constexpr int cache_line_bytes = 64;
/// The distance in bytes, about the memory latency times one core's bandwidth.
constexpr int prefetch_distance = 4096;
/// The distance in bytes per stream when reading several. More gains nothing on Zen 3 and slows 16-bit weights.
constexpr int stream_prefetch_distance = 6 * cache_line_bytes;

RUNNEL_INLINE void prefetch(const void* base, size_t offset) {
    // The address can be past the end of the weights. Prefetching it is harmless, but pointer arithmetic would be UB.
    const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace runnel::cpu
