// How each format's codes become bf16 in registers. All the matmul kernels take these types.
//
// `Widen` gives one pair of a word of codes, which lie as PlaceOfCode says.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/weights.h"

namespace longleaf {

using Bf16Pair = __nv_bfloat162;

__device__ inline Bf16Pair AsPair(uint32_t bits) {
  return *reinterpret_cast<const Bf16Pair*>(&bits);
}
__device__ inline uint32_t BitsOf(Bf16Pair pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// (bits & mask), as a pair of fractions of 128: so 128 plus two whole numbers.
__device__ inline Bf16Pair From128(uint32_t bits, uint32_t mask) {
  return AsPair(MaskAndSet(bits, mask, 0x43004300));
}

// As ScaleLayout stores them, and each in both halves.
struct LineScales {
  Bf16Pair scale;
  Bf16Pair zero_point;
};

template <int kBits_, bool kScaled_, bool kZeroPoints_ = false>
struct CodeTraits {
  static constexpr int kBits = kBits_;
  static constexpr bool kScaled = kScaled_;          // Before the tensor cores.
  static constexpr bool kZeroPoints = kZeroPoints_;  // A matrix may have them.
  static constexpr int kPieceSlices = 8 / kBits;     // Of 16 inputs.
};

struct NoCodes : CodeTraits<16, false> {};

struct Int8Codes : CodeTraits<8, false> {
  // Seven bits fit the fraction of 128, and the sign's bit turns the 128 that is taken away into
  // 256, so the difference is exact.
  __device__ static Bf16Pair Widen(uint32_t codes, int pair, LineScales /*line*/) {
    codes >>= 8 * pair;
    return __hsub2(From128(codes, 0x007F007F), From128(codes, 0x00800080));
  }
};

// This and E2M1 rely on bf16's subnormals; see ScaleExponent.
struct E4m3Codes : CodeTraits<8, true> {
  __device__ static Bf16Pair Widen(uint32_t codes, int pair, LineScales line) {
    const uint32_t extended = PickBytes(codes, pair == 0 ? 0xA280 : 0xB391);
    return __hmul2_rn(AsPair(extended << 4 & 0x87F087F0), line.scale);
  }
};

struct Int4Codes : CodeTraits<4, true, true> {
  __device__ static Bf16Pair Widen(uint32_t codes, int pair, LineScales line) {
    const Bf16Pair biased = From128(codes >> 4 * pair, 0x000F000F);
    return __hmul2_rn(__hsub2_rn(biased, line.zero_point), line.scale);
  }
};

struct E2m1Codes : CodeTraits<4, true> {
  // The product has two copies of each nibble: one with its sign in place, and one with the rest.
  __device__ static Bf16Pair Widen(uint32_t codes, int pair, LineScales line) {
    const uint32_t copies = (codes >> 4 * pair & 0x000F000F) * (1 << 12 | 1 << 6);
    return __hmul2_rn(AsPair(copies & 0x81C081C0), line.scale);
  }
};

// Calls `visit` with the codes of an element that IsWidened.
template <class Visit>
auto WithWidenedCodes(Element element, Visit visit) {
  if (element == Element::kE4M3) return visit(E4m3Codes());
  return element == Element::kInt4 ? visit(Int4Codes()) : visit(E2m1Codes());
}

// One span's scales for the two lines that a thread widens, which are 8 apart.
template <class Codes>
class ThreadScales {
 public:
  // `word` is the thread's among those of its run.
  __device__ void Load(const uint32_t* word, const ScaleLayout& layout) {
    constexpr uint32_t kMiddle = 0x43004300 + kMiddleNibble * 0x00010001;
    const bool stored = Codes::kZeroPoints && layout.run_words > ScaleLayout::kScaleWords;
    scales_ = word[0];
    zero_points_ = stored ? word[ScaleLayout::kScaleWords] : kMiddle;
  }

  // A pair from a word of the first line's codes, or of the second's.
  __device__ uint32_t Widen(uint32_t codes, int pair, int line) const {
    const auto own = [&](uint32_t both) {
      return line == 0 ? __low2bfloat162(AsPair(both)) : __high2bfloat162(AsPair(both));
    };
    return BitsOf(Codes::Widen(codes, pair, {own(scales_), own(zero_points_)}));
  }

  // The tensor cores' first operand for a slice. `codes` has a word of each line, from its piece.
  __device__ void WidenSlice(const uint32_t* codes, int slice, uint32_t (&operand)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      operand[i] = Widen(codes[i % 2], slice % Codes::kPieceSlices * 2 + i / 2, i % 2);
    }
  }

 private:
  uint32_t scales_ = 0;
  uint32_t zero_points_ = 0;
};

}  // namespace longleaf
