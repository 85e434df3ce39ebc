#pragma once

// Warp-wide instructions, with operands in the order of the PTX manual.

#include "block.h"

namespace emulator {

/// Operand 0 is the predicate.
void vote_any(std::array<Operands, lane_count>& operands);
/// Operands 0 and 1 are the value, and 2 the source lane.
void shuffle(std::array<Operands, lane_count>& operands);

// mma.sync with shape m16n8k8 (TF32) or m16n8k16. The operands are c0 to c3, a0 to a3, b0 and b1.
void emulate_mma_tf32(std::array<Operands, lane_count>& operands);
void emulate_mma_f16(std::array<Operands, lane_count>& operands);
void emulate_mma_bf16(std::array<Operands, lane_count>& operands);

}  // namespace emulator
