#include "ops/cpu/isa/neon_dotprod.h"

#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

constexpr Kernels neon_dotprod_kernels = make_kernels<NeonDotprod>();

}  // namespace runnel::cpu
