#include "ops/cpu/isa/avx2.h"

#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

constexpr Kernels avx2_kernels = make_kernels<Avx2>();

}  // namespace runnel::cpu
