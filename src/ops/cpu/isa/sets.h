#pragma once

#include "ops/cpu/kernels.h"

namespace runnel::cpu {

// Each table is defined in its own file, compiled for that instruction set and only on the matching architecture.
extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx_vnni_kernels;
extern const Kernels avx512_kernels;
extern const Kernels avx512_vnni_kernels;
extern const Kernels neon_kernels;
extern const Kernels neon_dotprod_kernels;
extern const Kernels neon_i8mm_kernels;

}  // namespace runnel::cpu
