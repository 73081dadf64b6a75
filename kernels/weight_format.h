// How weights are coded, in a checkpoint and on a device.
//
// A weight is its code's value, times its group's scale if there are groups, times its row's scale.
#pragma once

#include <cstdint>

#include "kernels/tensor.h"

namespace longleaf {

enum class Element : uint8_t {
  kFloat,  // No codes and no scales.
  kInt8,   // Made from floats as they are loaded; see int8.h. Never has groups.
  kE4M3,   // A sign, four bits of exponent with a bias of 7, and three of mantissa.
  kInt4,   // The nibble less its group's zero point, or less 8. Always has groups.
  kE2M1,   // A sign, and then 0, 0.5, 1, 1.5, 2, 3, 4 or 6. Always has groups.
};
inline constexpr int kElements = 5;

inline constexpr int kMiddleNibble = 8;

struct WeightFormat {
  Element element = Element::kFloat;
  // Neighbouring inputs that share a scale: 0, or a multiple of 16. A row's last may have fewer.
  int group = 0;
  DType scale_type = DType::kF32;  // Holds every group's scale exactly.
  bool zero_points = false;        // Only with kInt4: each group has its own, from 0 to 15.

  bool operator==(const WeightFormat&) const = default;

  LONGLEAF_SHARED bool quantized() const { return element != Element::kFloat; }
  // Of one weight, where floats have `type`.
  LONGLEAF_SHARED int Bits(DType type) const {
    if (!quantized()) return 8 * SizeOf(type);
    return element == Element::kInt4 || element == Element::kE2M1 ? 4 : 8;
  }
  LONGLEAF_SHARED int Groups(int inputs) const { return group > 0 ? CeilDiv(inputs, group) : 0; }
  // Of a row on a device, with its scales.
  int64_t RowBytes(int inputs, DType type) const {
    const int scales = Groups(inputs) * (SizeOf(scale_type) + (zero_points ? 1 : 0));
    return int64_t{inputs} * Bits(type) / 8 + scales + (quantized() ? SizeOf(DType::kF32) : 0);
  }
};

}  // namespace longleaf
