// The activation of a gated matmul, as kernels/matrix.h defines it.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/matrix.h"

namespace longleaf {

// The explicit roundings keep the compiler from fusing differently in each caller.
__device__ inline float ApplyGate(float gate, float up, const Gating& gating) {
  constexpr float kLog2E = 1.44269504F;
  const float g = gate > gating.limit ? gating.limit : gate;
  const float u = fabsf(up) > gating.limit ? copysignf(gating.limit, up) : up;
  const float slope = __fmaf_rn(__fmul_rn(gating.cubic, g), g, gating.slope);
  const float power = Exp2(__fmul_rn(__fmul_rn(slope, g), -kLog2E));
  return __fmul_rn(__fmul_rn(g, Reciprocal(__fadd_rn(1, power))), __fadd_rn(u, gating.offset));
}

}  // namespace longleaf
