#include "ops/cpu/isa/portable.h"

#include "ops/cpu/isa/sets.h"
#include "ops/cpu/kernels/table.h"

namespace runnel::cpu {

constexpr Kernels portable_kernels = make_kernels<Portable<4>>();

}  // namespace runnel::cpu
