#pragma once

#include "ops/cuda/kernels/warp.h"

namespace runnel::cuda {

RUNNEL_DEVICE float apply_activation(Epilogue activation, float up, float gate) {
    constexpr float sqrt_half = 0.70710678F;
    constexpr float sqrt_2_over_pi = 0.79788456F;
    if (activation == Epilogue::SwiGlu) return up * gate / (1 + expf(-gate));
    if (activation == Epilogue::Gelu) return 0.5F * up * (1 + erff(up * sqrt_half));
    if (activation == Epilogue::GeluTanh) return up / (1 + expf(-2 * sqrt_2_over_pi * (up + 0.044715F * up * up * up)));
    return up;
}

}  // namespace runnel::cuda
