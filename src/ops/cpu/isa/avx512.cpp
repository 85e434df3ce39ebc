#include "ops/cpu/isa/avx512.h"

#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

constexpr Kernels avx512_kernels = make_kernels<Avx512>();

}  // namespace runnel::cpu
