// Four-bit weights: integers and E2M1.
#pragma once

#include "kernels/cpu/vector/widened.h"

namespace longleaf {
namespace {

class NibbleCodes {
 public:
  static constexpr int kPerWord = 8;
  static constexpr int kLongestRun = 32;
  static constexpr bool kMayHaveZeroPoints = true;

  HWY_INLINE explicit NibbleCodes(Element element) : values_(kValues[element == Element::kE2M1]) {}

  HWY_INLINE Words Pair(Words word, int pair) const {
    return values_(hn::ShiftRightSame(word, 4 * pair));
  }

 private:
  static constexpr std::array<Sixteen, 2> kValues = [] {
    std::array<Sixteen, 2> values{};
    for (int code = 0; code < 16; ++code) {
      values[0][code] = BitsOf(static_cast<float>(code - kMiddleNibble));
      values[1][code] = BitsOf(DecodeE2M1(code));
    }
    return values;
  }();

  HalfTable values_;
};

}  // namespace
}  // namespace longleaf
