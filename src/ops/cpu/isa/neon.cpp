#include "ops/cpu/isa/neon.h"

#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

constexpr Kernels neon_kernels = make_kernels<Neon>();

}  // namespace runnel::cpu
