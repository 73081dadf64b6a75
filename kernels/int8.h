// Eight-bit numbers: a vector is kept as codes from -127 to 127 and one scale.
#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace longleaf {

inline constexpr float kHighestCode = 127;

// `peak` is the vector's largest magnitude. The caller may round the scale before it encodes.
LONGLEAF_SHARED inline float ScaleFor(float peak) { return peak / kHighestCode; }

// Calls no library function, so that loops over it vectorise.
LONGLEAF_SHARED inline int8_t EncodeInt8(float value, float scale) {
  constexpr float kRounder = 0x1.8p23F;
  float code = value / (scale > 0 ? scale : 1);
  code = code < kHighestCode ? code : kHighestCode;
  code = code > -kHighestCode ? code : -kHighestCode;
  return static_cast<int8_t>(code + kRounder - kRounder);
}

}  // namespace longleaf
