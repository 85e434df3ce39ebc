// The stub that replaces this directory in a build without the CUDA toolkit.

#include "base/error.h"
#include "ops/gpu.h"

namespace runnel {

std::unique_ptr<Backend> create_gpu_backend(const GpuOptions& /*options*/) {
    throw_error("this build has no CUDA support");
}

}  // namespace runnel
