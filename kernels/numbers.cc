#include "kernels/numbers.h"

#include <cmath>
#include <cstring>

namespace longleaf {
namespace {

struct F16 {
  uint16_t bits = 0;

  F16() = default;
  explicit F16(float exact)
      : bits((std::signbit(exact) ? 0x8000 : 0) |
             std::bit_cast<uint32_t>(std::abs(exact) * 0x1p-112F) >> 13) {}
  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7FFF;
    // The product rebiases the exponent, subnormals included.
    const float value = magnitude < 0x7C00 ? std::bit_cast<float>(magnitude << 13) * 0x1p112F
                                           : (magnitude == 0x7C00 ? INFINITY : NAN);
    return bits >> 15 ? -value : value;
  }
};

template <class From, class To>
void ConvertAs(const void* from, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, static_cast<const std::byte*>(from) + i * sizeof(From), sizeof(From));
    const To converted(static_cast<float>(value));
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &converted, sizeof(To));
  }
}

template <class To>
void ConvertTo(const void* from, DType from_type, void* to, int64_t count) {
  switch (from_type) {
    case DType::kF32:
      return ConvertAs<float, To>(from, to, count);
    case DType::kBF16:
      return ConvertAs<BF16, To>(from, to, count);
    case DType::kF16:
      return ConvertAs<F16, To>(from, to, count);
  }
}

}  // namespace

void Convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (from_type == to_type) {
    std::memcpy(to, from, count * SizeOf(to_type));
  } else if (to_type == DType::kF32) {
    ConvertTo<float>(from, from_type, to, count);
  } else if (to_type == DType::kBF16) {
    ConvertTo<BF16>(from, from_type, to, count);
  } else {
    ConvertTo<F16>(from, from_type, to, count);
  }
}

}  // namespace longleaf
