// Vector building blocks, for the instruction set that the including file is compiled for.
// Everything has internal linkage, or the linker could give one path another's instructions.
#pragma once

#include <hwy/highway.h>

#include <type_traits>

#include "kernels/cpu/vector_kernels.h"
#include "kernels/numbers.h"

#define LONGLEAF_UNROLL _Pragma("GCC unroll 16")

namespace longleaf {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
constexpr FloatTag kFloats;
constexpr hn::RebindToUnsigned<FloatTag> kWords;
constexpr hn::RebindToSigned<FloatTag> kInts;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<decltype(kWords)>;

constexpr int kLanes = hn::MaxLanes(kFloats);
// Registers left for sums once the operands have theirs.
constexpr int kAccumulators = kLanes == 16 ? 24 : 8;

template <class T>
constexpr int kPerWord = sizeof(Word) / sizeof(T);

constexpr int Least(int a, int b) { return a < b ? a : b; }
constexpr int Most(int a, int b) { return a > b ? a : b; }

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats Load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE Words LoadWords(const Word* from) { return hn::LoadU(kWords, from); }
HWY_INLINE float Total(Floats v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }
HWY_INLINE float Highest(Floats v) { return hn::GetLane(hn::MaxOfLanes(kFloats, v)); }

HWY_INLINE void Store(Floats v, float* to) { hn::StoreU(v, kFloats, to); }

HWY_INLINE void Store(Floats v, BF16* to) {
#ifdef __AVX512BF16__
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(v.raw)));
#else
  const Words bits = hn::BitCast(kWords, v);
  const Words odd = hn::ShiftRight<16>(bits) & hn::Set(kWords, 1);
  const Words rounded = hn::ShiftRight<16>(bits + hn::Set(kWords, 0x7FFF) + odd);
  const hn::Rebind<uint16_t, FloatTag> halves;
  hn::StoreU(hn::DemoteTo(halves, hn::BitCast(kInts, rounded)), halves, &to->bits);
#endif
}

// sum + a . b, within each word.
template <class T>
HWY_INLINE Floats Dot(Words a, Words b, Floats sum) {
  const auto floats = [](Words words) { return hn::BitCast(kFloats, words); };
  if constexpr (std::is_same_v<T, float>) {
    return hn::MulAdd(floats(a), floats(b), sum);
  } else {
#ifdef __AVX512BF16__
    return Floats{_mm512_dpbf16_ps(sum.raw, __builtin_bit_cast(__m512bh, b.raw),
                                   __builtin_bit_cast(__m512bh, a.raw))};
#else
    const Words upper = hn::Set(kWords, 0xFFFF0000);
    sum = hn::MulAdd(floats(hn::ShiftLeft<16>(a)), floats(hn::ShiftLeft<16>(b)), sum);
    return hn::MulAdd(floats(a & upper), floats(b & upper), sum);
#endif
  }
}

// The sums of kRows rows by kVectors vectors of outputs, held in registers.
template <class T, int kRows, int kVectors>
struct Accumulators {
  Floats sums[kRows][kVectors];

  HWY_INLINE Accumulators() {
    Each([&](int row, int vector) { sums[row][vector] = hn::Zero(kFloats); });
  }

  // Adds one word's products. `word_of(row)` gives a word, and `lanes_of(vector)` a vector.
  HWY_INLINE void Add(auto word_of, auto lanes_of) {
    Words operands[kVectors];
    LONGLEAF_UNROLL
    for (int v = 0; v < kVectors; ++v) operands[v] = lanes_of(v);
    LONGLEAF_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Words word = hn::Set(kWords, word_of(row));
      LONGLEAF_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Dot<T>(word, operands[v], sums[row][v]);
    }
  }

  HWY_INLINE void Each(auto visit) {
    LONGLEAF_UNROLL
    for (int row = 0; row < kRows; ++row) {
      LONGLEAF_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) visit(row, vector);
    }
  }
};

// Calls `run` with `rows`, from 1 to kMost, as a constant.
template <int kMost>
HWY_INLINE void WithConstant(int rows, auto run) {
  if (rows == kMost) return run(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) WithConstant<kMost - 1>(rows, run);
}

// 2^x to within 2e-7, exactly 1 at 0, and 0 below -126. `x` is below 127.
HWY_INLINE Floats Exp2(Floats x) {
  // Adding this leaves the nearest integer in the low bits.
  const Floats shifter = Splat(0x1.8p23F);
  const Floats shifted = x + shifter;
  const Floats fraction = x - (shifted - shifter);
  Floats power = Splat(1.3264727e-3F);
  for (const float coefficient : {9.6715127e-3F, 5.5507337e-2F, 0.24022242F, 0.69314698F, 1.0F}) {
    power = hn::MulAdd(power, fraction, Splat(coefficient));
  }
  const Words bits = hn::BitCast(kWords, power) + hn::ShiftLeft<23>(hn::BitCast(kWords, shifted));
  return hn::IfThenElseZero(x > Splat(-126), hn::BitCast(kFloats, bits));
}

}  // namespace
}  // namespace longleaf
