// Conversions between the number formats, on the host.
#pragma once

#include <bit>
#include <cstdint>

#include "kernels/tensor.h"

namespace longleaf {

struct BF16 {
  uint16_t bits = 0;

  BF16() = default;
  // Rounds to nearest, ties to even.
  explicit BF16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Converts `count` numbers of any type to kF32 or kBF16. Neither side needs alignment.
void Convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);

}  // namespace longleaf
