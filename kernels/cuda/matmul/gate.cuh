// The activation of a gated matmul, as kernels/matrix.h defines it.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/matrix.h"

namespace longleaf {

// The explicit roundings, here and below, keep the compiler from fusing differently in each caller.
__device__ inline float Sigmoid(float x) {
  constexpr float kLog2E = 1.44269504F;
  return Reciprocal(__fadd_rn(1, Exp2(__fmul_rn(x, -kLog2E))));
}

__device__ inline float ApplyGate(float gate, float up, const Gating& gating) {
  const float g = gate > gating.limit ? gating.limit : gate;
  const float u = fabsf(up) > gating.limit ? copysignf(gating.limit, up) : up;
  const float slope = __fmaf_rn(__fmul_rn(gating.cubic, g), g, gating.slope);
  return __fmul_rn(__fmul_rn(g, Sigmoid(__fmul_rn(slope, g))), __fadd_rn(u, gating.offset));
}

}  // namespace longleaf
