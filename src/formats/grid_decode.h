#pragma once

#include "formats/block_layouts.h"
#include "formats/block_types.h"

namespace runnel {

/// Each function writes the eight groups of `block` to `out`, with codebook indices as codes.
void unpack_iq1_s(const layout::Iq1S& block, UnpackedGroup* out);
void unpack_iq1_m(const layout::Iq1M& block, UnpackedGroup* out);
void unpack_iq2_xxs(const layout::Iq2Xxs& block, UnpackedGroup* out);
void unpack_iq2_xs(const layout::Iq2Xs& block, UnpackedGroup* out);
void unpack_iq2_s(const layout::Iq2S& block, UnpackedGroup* out);
void unpack_iq3_xxs(const layout::Iq3Xxs& block, UnpackedGroup* out);
void unpack_iq3_s(const layout::Iq3S& block, UnpackedGroup* out);

}  // namespace runnel
