// E4M3 weights.
#pragma once

#include "kernels/cpu/vector/widened.h"

namespace longleaf {
namespace {

struct Fp8Format {
  static constexpr int kPerWord = 4;
  static constexpr int kLongestRun = 64;
  static constexpr bool kMayHaveZeroPoints = false;
  static constexpr float kMagnified = 1;
};

template <class F>
struct Fp8Codes : Fp8Format {
  using Factor = F;

  explicit Fp8Codes(Element /*element*/) {}

  // In a float's bits a code is its value over 2^120, also if it is subnormal.
  HWY_INLINE Words Widen(Words word, int input) const {
    const int byte = input % 2 * 2 + input / 2;
    const Ints moved =
        hn::ShiftRight<4>(hn::BitCast(kInts, hn::ShiftLeftSame(word, 24 - 8 * byte)));
    return hn::BitCast(kWords,
                       AsFloats(Masked<0x87F00000>(hn::BitCast(kWords, moved))) * Splat(0x1p120F));
  }
};

#ifdef __AVX512BF16__
template <>
class Fp8Codes<BF16> : public Fp8Format {
 public:
  using Factor = BF16;

  HWY_INLINE explicit Fp8Codes(Element /*element*/) : addends_(kAddends) {}

  HWY_INLINE Words Widen(Words word, int input) const {
    const Words magnitudes = Masked<0x007F007F>(input == 0 ? word : hn::ShiftRight<8>(word));
    const auto kinds = hn::Min(hn::BitCast(kShorts, magnitudes), hn::Set(kShorts, kFirstNormal));
    const Words signs = Masked<0x80008000>(input == 0 ? hn::ShiftLeft<8>(word) : word);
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
#endif

}  // namespace
}  // namespace longleaf
