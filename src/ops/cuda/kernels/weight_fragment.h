#pragma once

#include <utility>

#include "ops/cuda/kernels/warp.h"
#include "ops/cuda/kernels/weight_layouts.h"

namespace runnel::cuda {

using Float4 = Vector<float, 4>;
using Half4 = Vector<uint32_t, 2>;
using Half8 = Vector<uint32_t, 4>;

struct ScaleAndMinimum {
    float scale;
    float minimum;
};

RUNNEL_DEVICE ScaleAndMinimum decode_scales(const GroupScales& row, int unit) {
    return {convert_half(row.scales[unit / 2]), 0};
}

RUNNEL_DEVICE ScaleAndMinimum decode_scales(const GroupFactors& row, int unit) {
    return {convert_half(row.scale) * row.scale_factors[unit / 2],
            convert_half(row.minimum) * row.minimum_factors[unit / 2]};
}

RUNNEL_DEVICE ScaleAndMinimum decode_scales(const UnitFactors& row, int unit) {
    return {row.scale * row.scale_factors[unit], 0};
}

RUNNEL_DEVICE ScaleAndMinimum decode_scales(const UnitScales* row, int unit) {
    return {row->scales[unit], row->minimums[unit]};
}

/// Loads scales into registers. UnitScales would need too many registers, so its overload returns a pointer.
template <typename Scales>
RUNNEL_DEVICE Scales load_scales(const Scales& row) {
    return row;
}

RUNNEL_DEVICE const UnitScales* load_scales(const UnitScales& row) {
    return &row;
}

RUNNEL_DEVICE Pair<float> unpack_bfloat2(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

/// Runs two MMAs, which cover the 32 values of k that the four lanes of a quad hold.
RUNNEL_DEVICE void mma_half8(Accumulator& sums, const Half8& upper, const Half8& lower, const Half8& b) {
    mma_f16(sums, {upper[0], upper[1]}, {lower[0], lower[1]}, {b[0], b[1]});
    mma_f16(sums, {upper[2], upper[3]}, {lower[2], lower[3]}, {b[2], b[3]});
}

/// Loads and dequantizes one lane's 32 weights of one row in one step.
template <typename Layout, bool is_quantized = Layout::is_quantized>
class WeightFragment;

template <typename Layout>
class WeightFragment<Layout, false> {
public:
    RUNNEL_DEVICE WeightFragment(const std::byte* tile, int step_count, int step, int row, int quad_lane)
        : start_(tile + ((row * step_count + step) * columns_per_step * Layout::value_bytes + 16 * quad_lane)) {
        if constexpr (Layout::format != PackedFormat::F32) {
#pragma unroll
            for (int i = 0; i < 4; ++i) pairs_[i] = load<Vector<uint32_t, 4>>(start_ + 64 * i);
        }
    }

    RUNNEL_DEVICE Float4 get_weights(int unit) const {
        if constexpr (Layout::format == PackedFormat::F32) {
            return load<Float4>(start_ + 64 * unit);  // loaded lazily: all eight units would spill registers
        } else {
            const Pair<float> first = unpack_half2(pairs_[unit / 2][2 * (unit % 2)]);
            const Pair<float> second = unpack_half2(pairs_[unit / 2][2 * (unit % 2) + 1]);
            return {{first[0], first[1], second[0], second[1]}};
        }
    }

private:
    const std::byte* start_;
    std::array<Vector<uint32_t, 4>, 4> pairs_;
};

template <typename Layout>
class WeightFragment<Layout, true> {
public:
    RUNNEL_DEVICE WeightFragment(const std::byte* tile, int /*step_count*/, int step, int row, int quad_lane) {
        const std::byte* const start = tile + step * Layout::step_bytes;
        const int lane = 4 * row + quad_lane;
        low_ = load<Vector<uint32_t, 4>>(start + sizeof low_ * lane);
        if constexpr (Layout::high_bits > 0) high_ = load<HighWords>(start + Layout::high_offset + sizeof high_ * lane);
        scales_ = load_scales(reinterpret_cast<const typename Layout::Scales*>(start + Layout::scales_offset)[row]);
    }

    /// Returns the unit's four codes minus the zero point, as two packed BF16 pairs.
    RUNNEL_DEVICE Pair<uint32_t> get_codes(int unit) const {
        return {decode_pair(2 * unit), decode_pair(2 * unit + 1)};
    }
    RUNNEL_DEVICE ScaleAndMinimum get_scales(int unit) const { return decode_scales(scales_, unit); }

    RUNNEL_DEVICE Float4 get_weights(int unit) const {
        const ScaleAndMinimum affine = get_scales(unit);
        const Pair<float> first = unpack_bfloat2(decode_pair(2 * unit));
        const Pair<float> second = unpack_bfloat2(decode_pair(2 * unit + 1));
        return {{affine.scale * first[0] - affine.minimum, affine.scale * first[1] - affine.minimum,
                 affine.scale * second[0] - affine.minimum, affine.scale * second[1] - affine.minimum}};
    }

private:
    using HighWords = Vector<uint32_t, (Layout::high_bits > 0 ? Layout::high_bits : 1)>;
    static constexpr uint32_t both_halves = 0x00010001;

    /// The BF16 bit pattern 0x4300 | n equals 128 + n for n <= 127, so decoding needs only a subtraction.
    RUNNEL_DEVICE uint32_t decode_pair(int pair) const {
        constexpr int bits = Layout::high_bits;
        uint32_t code = low_[Layout::get_word_index(pair, 4)] >> Layout::get_shift(pair, 4) & 15 * both_halves;
        if constexpr (bits > 0) {
            code |= (high_[Layout::get_word_index(pair, bits)] >> Layout::get_shift(pair, bits) &
                     ((1 << bits) - 1) * both_halves)
                    << 4;
        }
        if constexpr (bits == 4) {
            static_assert(Layout::zero_point == 128);  // the code's top bit selects -128 or -256
            return add_bfloat2(0x4300 * both_halves | (code & 0x7F * both_halves),
                               0xC380 * both_halves ^ (code & 0x80 * both_halves));
        } else {
            return add_bfloat2(0x4300 * both_halves | code, (0xC300 | Layout::zero_point) * both_halves);
        }
    }

    Vector<uint32_t, 4> low_;
    HighWords high_;
    decltype(load_scales(std::declval<const typename Layout::Scales&>())) scales_;
};

}  // namespace runnel::cuda
