#pragma once

#include <type_traits>

#include "formats/codebook.h"
#include "ops/cpu/kernels/vectors.h"
#include "ops/cpu/packing.h"

namespace runnel::cpu {

using CodeBytes = VectorOf<uint8_t, 16>::Type;

/// Unpacks one group of one vector of a panel's rows. The constructor loads the scales; codes are loaded per step.
template <typename Isa, PackedFormat Format>
class GroupWeights {
public:
    using Float = typename Isa::Float;
    using Int = typename Isa::Int;
    using Word = typename Isa::Word;

    static constexpr PackedFormat packing = Format;
    static constexpr bool has_half_factors = packing.factors == FactorLayout::PerHalf;
    static constexpr bool has_8bit_codes = packing.bits == 8 || packing.table == CodeTable::EightBits;
    static constexpr bool has_7bit_codes = packing.table == CodeTable::SevenBits;
    /// Without has_int32_sums, 8-bit codes are multiplied as int16, because two products can overflow 16 bits.
    static constexpr bool uses_int16 = packing.bits == 16 || (has_8bit_codes && !Isa::has_int32_sums);
    /// The code that represents 0. With has_half_factors it is 32 or 64, which half_bias subtracts.
    static constexpr int zero_point = uses_int16                           ? 0
                                      : has_half_factors                   ? (has_7bit_codes ? 64 : 32)
                                      : has_8bit_codes                     ? (Isa::has_signed_dot ? 0 : 128)
                                      : packing.table == CodeTable::Float4 ? 12
                                                                           : packing.zero_point;
    static constexpr int step_count = uses_int16 ? 16 : 8;
    static constexpr bool has_5bit_codes = packing.bits == 5 || packing.table == CodeTable::Float4;
    /// A 16-bit sum holds only two products of 7-bit codes (2 * 127 * 127), and the bias would then overflow.
    static constexpr bool widens_each_step = has_7bit_codes && !Isa::has_int32_sums;
    /// Steps are accumulated in chains, each widened to 32 bits once. A 16-bit sum holds 16 products of 4-bit codes
    /// (16 * 15 * 127), 8 of 5-bit codes, and 8 of 6-bit codes that the bias has centered (8 * 32 * 127).
    static constexpr int chain_count = widens_each_step                                               ? step_count
                                       : has_half_factors || (has_5bit_codes && !Isa::has_int32_sums) ? 2
                                                                                                      : 1;

    static constexpr int tile_rows = uses_int16 ? Isa::int16_tile_rows : Isa::int8_tile_rows;
    /// The rows of a register tile that spans two output tiles, or 0 if there is no such kernel.
    static constexpr int paired_tile_rows = chain_count == 1 ? Isa::paired_tile_rows : 0;
    using Input = std::conditional_t<uses_int16, Int16Group, Int8Group>;

    RUNNEL_INLINE GroupWeights() = default;
    /// `group` points to the group's factors and first codes, and `header` to its block's scale. `row` is this vector's
    /// first row in the panel. `table` holds the codebook's values plus zero_point.
    RUNNEL_INLINE GroupWeights(const std::byte* header, const Panel& group, int row, CodeBytes table)
        : words_(group.codes + 4 * row), stream_stride_(group.stream_stride), table_(table) {
        if constexpr (packing.bits < 16) read_scales(header + 2 * row, group.scales + 2 * row);
    }

    /// Returns the weights that multiply 32-bit word `step` of the input's codes.
    RUNNEL_INLINE Int load_codes(int step) const {
        if constexpr (packing.bits == 16) {
            return bit_cast_to<Int>(load_word(step));
        } else if constexpr (uses_int16) {
            const auto pairs = bit_cast_to<typename Isa::Uint16>(load_code_bytes(step / 2));
            return bit_cast_to<Int>(bit_cast_to<typename Isa::Int16>(step % 2 == 0 ? pairs << 8 : pairs) >> 8);
        } else {
            return bit_cast_to<Int>(load_code_bytes(step));
        }
    }

    /// Reduces a chain's partial sums to one int32 per lane.
    RUNNEL_INLINE Int widen_chain(Int sums, int chain) const {
        return uses_int16 ? sums
                          : Isa::widen_sums(sums, has_half_factors ? scale_factors[2 * chain / chain_count]
                                                                   : expand_factor(Int{} + 1));
    }

    Int scale_factors[2]{};  ///< used only with has_half_factors
    Int minimum_factors[2]{};
    Float scale{};
    Float offset{};  ///< multiplies minus_8_sum or, with has_half_factors, the scaled half_bias

private:
    RUNNEL_INLINE Word load_word(int i) const {
        constexpr int stream_count = packing.count_code_streams();
        return load<Word>(words_ + i % stream_count * stream_stride_ + i / stream_count * 4 * Isa::rows_per_panel);
    }

    /// Returns the `Bits` bits from bit `ToBit` upward of the codes of columns 4j to 4j + 3.
    template <int Bits, int ToBit>
    RUNNEL_INLINE Word load_plane(int j) const {
        const Word word = load_word(ToBit + j % Bits);
        const int from_bit = Bits * (j / Bits);
        return (from_bit >= ToBit ? word >> (from_bit - ToBit) : word << (ToBit - from_bit)) &
               (((1U << Bits) - 1) << ToBit) * 0x01010101U;
    }

    RUNNEL_INLINE Word load_code_bytes(int j) const {
        constexpr int low_bit_count = packing.count_low_bits();
        constexpr int high_bit_count = packing.count_high_bits();
        Word code = load_plane<low_bit_count, 0>(j);
        if constexpr (high_bit_count > 0) code |= load_plane<high_bit_count, low_bit_count>(j);
        if constexpr (packing.table != CodeTable::None) {
            return bit_cast_to<Word>(Isa::lookup_bytes(table_, bit_cast_to<Int>(code)));
        } else if constexpr (has_8bit_codes) {
            return zero_point == 0 ? code : code ^ 0x80808080U;
        } else {
            return code + (zero_point - packing.zero_point) * 0x01010101U;
        }
    }

    RUNNEL_INLINE void read_scales(const std::byte* header, const std::byte* factor_words) {
        scale = packing.table == CodeTable::Float4 ? bit_cast_to<Float>(Isa::load_uint16(header) << 16)
                                                   : Isa::load_f16(header);
        Float minimum{};
        if constexpr (packing.has_minimum) minimum = Isa::load_f16(header + 2 * Isa::rows_per_panel);
        if constexpr (has_half_factors) {
            const Int factors = Isa::load_uint16(factor_words);
            for (int half = 0; half < 2; ++half) {
                const Int byte = factors << (24 - 8 * half) >> 24;
                scale_factors[half] = expand_factor(packing.has_minimum ? byte & 15 : byte);
                minimum_factors[half] = expand_factor(byte >> 4 & 15);
            }
            offset = minimum * (1.0F / 32);
            return;
        }
        if constexpr (packing.factors == FactorLayout::PerGroup) {
            const Int factors = Isa::load_uint16(factor_words);
            scale *= to_float<Isa>(packing.has_minimum ? factors & 0xFF : factors << 24 >> 24);
            minimum *= to_float<Isa>(factors >> 8);
        }
        offset = !packing.has_minimum ? scale * (zero_point / 8.0F) : minimum * 0.125F;
    }

    static RUNNEL_INLINE Int expand_factor(Int value) {
        return Isa::has_int32_sums ? value : (value & 0xFFFF) | value << 16;
    }

    const std::byte* words_;
    size_t stream_stride_;
    CodeBytes table_;
};

}  // namespace runnel::cpu
