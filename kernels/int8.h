// Eight-bit numbers: a vector is kept as codes from -127 to 127 and one scale.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/tensor.h"

namespace longleaf {

inline constexpr float kHighestCode = 127;

// `peak` is the vector's largest magnitude. The caller may round the scale before it encodes.
LONGLEAF_SHARED inline float ScaleFor(float peak) { return peak / kHighestCode; }

LONGLEAF_SHARED inline int8_t EncodeInt8(float value, float scale) {
  const float code = scale > 0 ? rintf(value / scale) : 0;
  return static_cast<int8_t>(fminf(fmaxf(code, -kHighestCode), kHighestCode));
}

}  // namespace longleaf
