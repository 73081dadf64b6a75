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

// The codes of weight_format.h. E4M3's one NaN is not told apart, and reads as 480.
constexpr float DecodeE4M3(int code) {
  const int exponent = code >> 3 & 15;
  const int steps = exponent == 0 ? code & 7 : (8 | (code & 7)) << (exponent - 1);
  return static_cast<float>(steps) * ((code & 0x80) != 0 ? -0x1p-9F : 0x1p-9F);
}
constexpr float DecodeE2M1(int code) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

// Converts `count` numbers between types. Neither side needs alignment. A number that goes to kF16
// must be one that it holds exactly.
void Convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);

}  // namespace longleaf
