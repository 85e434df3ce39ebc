#include "base/os/os.h"

namespace runnel::os {

bool has_cpu_feature(CpuFeature feature) {
    switch (feature) {
        case CpuFeature::Avx2:
            return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
        case CpuFeature::Avx512:
            return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                   __builtin_cpu_supports("avx512vl");
        case CpuFeature::Avx512Vnni:
            return __builtin_cpu_supports("avx512vnni");
        default:
            return __builtin_cpu_supports("avxvnni");
    }
}

}  // namespace runnel::os
