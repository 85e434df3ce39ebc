#include "formats/grid_decode.h"

#include <cstring>

#include "formats/block_grids.h"

// A group has four subgroups of eight weights. Each subgroup is decoded in one 64-bit word, one byte per weight.

namespace runnel {
namespace {

using layout::get_bits;

constexpr uint64_t byte_low_bits = 0x0101010101010101U;

/// Moves bit i of `signs` to the lowest bit of byte i.
uint64_t expand_sign_bits(unsigned signs) {
    const uint64_t isolated_bits = signs * byte_low_bits & 0x8040201008040201U;
    return (isolated_bits + 0x7F * byte_low_bits) >> 7 & byte_low_bits;
}

/// Appends the implicit eighth sign bit, which makes the number of negative weights even.
unsigned add_parity_sign(unsigned signs) {
    return signs | __builtin_parity(signs) << 7;
}

uint64_t decode_iq1(unsigned grid_index, bool is_delta_negative) {
    return grid::iq1[grid_index] | is_delta_negative * (byte_low_bits << 2);
}

uint64_t decode_iq2(uint64_t levels, unsigned signs) {
    return levels | expand_sign_bits(signs) << 2;
}

uint64_t decode_iq3(uint64_t first_four, uint64_t last_four, unsigned signs) {
    return first_four | last_four << 32 | expand_sign_bits(signs) << 3;
}

/// Fills each group g from get_codes(g, 0 to 3) and get_scale(g, 0 or 1). A stored scale s is the factor 2s + 1.
template <typename GetCodes, typename GetScale>
void fill_groups(Half scale, UnpackedGroup* out, const GetCodes& get_codes, const GetScale& get_scale) {
    const float block_scale = half_to_float(scale);
#pragma GCC unroll 8  // makes the shift amounts compile-time constants
    for (int g = 0; g < 8; ++g) {
        out[g] = {.scale = block_scale};
        for (int subgroup = 0; subgroup < 4; ++subgroup) {
            const uint64_t indices = get_codes(g, subgroup);
            std::memcpy(out[g].code + 8 * subgroup, &indices, sizeof indices);
        }
        for (int half = 0; half < 2; ++half) out[g].scale_factor[half] = 2 * get_scale(g, half) + 1;
    }
}

}  // namespace

void unpack_iq1_s(const layout::Iq1S& block, UnpackedGroup* out) {
    const auto get_codes = [&](int g, int subgroup) {
        return decode_iq1(block.indices[g][subgroup] | get_bits(block.groups[g], 3 * subgroup, 3) << 8,
                          get_bits(block.groups[g], 15, 1));
    };
    fill_groups(block.scale, out, get_codes, [&](int g, int /*half*/) { return get_bits(block.groups[g], 12, 3); });
}

void unpack_iq1_m(const layout::Iq1M& block, UnpackedGroup* out) {
    Half scale = 0;
    for (int i = 0; i < 4; ++i) scale |= get_bits(block.scales[i], 12, 4) << 4 * i;
    const auto get_codes = [&](int g, int subgroup) {
        return decode_iq1(block.indices[g][subgroup] | get_bits(block.subgroups[g], 4 * subgroup, 3) << 8,
                          get_bits(block.subgroups[g], 4 * subgroup + 3, 1));
    };
    fill_groups(scale, out, get_codes,
                [&](int g, int half) { return get_bits(block.scales[g / 2], 6 * (g % 2) + 3 * half, 3); });
}

void unpack_iq2_xxs(const layout::Iq2Xxs& block, UnpackedGroup* out) {
    const auto get_codes = [&](int g, int subgroup) {
        return decode_iq2(grid::iq2_xxs[block.groups[g].indices[subgroup]],
                          add_parity_sign(block.groups[g].signs_and_scale.get_signs(subgroup)));
    };
    fill_groups(block.scale, out, get_codes,
                [&](int g, int /*half*/) { return block.groups[g].signs_and_scale.get_scale(); });
}

void unpack_iq2_xs(const layout::Iq2Xs& block, UnpackedGroup* out) {
    const auto get_codes = [&](int g, int subgroup) {
        return decode_iq2(grid::iq2_xs[get_bits(block.subgroups[g][subgroup], 0, 9)],
                          add_parity_sign(get_bits(block.subgroups[g][subgroup], 9, 7)));
    };
    fill_groups(block.scale, out, get_codes, [&](int g, int half) { return get_bits(block.scales[g], 4 * half, 4); });
}

void unpack_iq2_s(const layout::Iq2S& block, UnpackedGroup* out) {
    const auto get_codes = [&](int g, int subgroup) {
        return decode_iq2(grid::iq2_s[block.indices[g][subgroup] | get_bits(block.high[g], 2 * subgroup, 2) << 8],
                          block.signs[g][subgroup]);
    };
    fill_groups(block.scale, out, get_codes, [&](int g, int half) { return get_bits(block.scales[g], 4 * half, 4); });
}

void unpack_iq3_xxs(const layout::Iq3Xxs& block, UnpackedGroup* out) {
    const auto get_codes = [&](int g, int subgroup) {
        return decode_iq3(grid::iq3_xxs[block.indices[g][2 * subgroup]],
                          grid::iq3_xxs[block.indices[g][2 * subgroup + 1]],
                          add_parity_sign(block.groups[g].get_signs(subgroup)));
    };
    fill_groups(block.scale, out, get_codes, [&](int g, int /*half*/) { return block.groups[g].get_scale(); });
}

void unpack_iq3_s(const layout::Iq3S& block, UnpackedGroup* out) {
    const auto get_codes = [&](int g, int subgroup) {
        const auto get_point = [&](int i) {
            return grid::iq3_s[block.indices[g][i] | get_bits(block.high[g], i, 1) << 8];
        };
        return decode_iq3(get_point(2 * subgroup), get_point(2 * subgroup + 1), block.signs[g][subgroup]);
    };
    fill_groups(block.scale, out, get_codes,
                [&](int g, int /*half*/) { return get_bits(block.scales[g / 2], 4 * (g % 2), 4); });
}

}  // namespace runnel
