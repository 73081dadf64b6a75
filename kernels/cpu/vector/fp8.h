// E4M3 weights.
#pragma once

#include "kernels/cpu/vector/widened.h"

namespace longleaf {
namespace {

class Fp8Codes {
 public:
  static constexpr int kPerWord = 4;
  static constexpr int kLongestRun = 64;
  static constexpr bool kMayHaveZeroPoints = false;

  HWY_INLINE explicit Fp8Codes(Element /*element*/) : addends_(kAddends) {}

  HWY_INLINE Words Pair(Words word, int pair) const {
    const Words magnitudes = Masked<0x007F007F>(pair == 0 ? word : hn::ShiftRight<8>(word));
    const auto kinds = hn::Min(hn::BitCast(kShorts, magnitudes), hn::Set(kShorts, kFirstNormal));
    const Words signs = Masked<0x80008000>(pair == 0 ? hn::ShiftLeft<8>(word) : word);
    return (hn::ShiftLeft<4>(magnitudes) + addends_(hn::BitCast(kWords, kinds))) | signs;
  }

 private:
  static constexpr int kFirstNormal = 8;
  // What a magnitude, moved into place, lacks of its bf16. For all normal codes that is the
  // difference of the biases. The bf16 product would flush a subnormal, so those become normal.
  static constexpr Sixteen kAddends = [] {
    Sixteen addends{};
    for (int code = 0; code <= kFirstNormal; ++code)
      addends[code] = BitsOf(DecodeE4M3(code)) - (code << 4);
    return addends;
  }();

  HalfTable addends_;
};

}  // namespace
}  // namespace longleaf
