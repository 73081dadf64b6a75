// Vector building blocks, for the instruction set that the including file is compiled for.
// Everything has internal linkage, or the linker could give one path another's instructions.
#pragma once

#include <hwy/highway.h>

#include <type_traits>

#include "kernels/cpu/vector_kernels.h"
#include "kernels/numbers.h"

// For an inner loop's function. Its lambdas must vanish early, or its sums end up in memory.
#define LONGLEAF_KERNEL HWY_NOINLINE HWY_FLATTEN
#define LONGLEAF_UNROLL _Pragma("GCC unroll 16")

namespace longleaf {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
constexpr FloatTag kFloats;
constexpr hn::RebindToUnsigned<FloatTag> kWords;
constexpr hn::RebindToSigned<FloatTag> kInts;
constexpr hn::Repartition<int16_t, FloatTag> kShorts;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<decltype(kWords)>;
using Ints = hn::Vec<decltype(kInts)>;

constexpr int kLanes = hn::MaxLanes(kFloats);
// Registers left for sums once the operands have theirs.
constexpr int kAccumulators = kLanes == 16 ? 24 : 12;

// Numbers of a key or a value in one lane. Their codes are widened as they are loaded.
template <class T>
constexpr int kPerLane = std::is_same_v<T, BF16> ? 2 : 1;

// The type of the factors that meet lanes of T. With no bf16 dot product they are widened once,
// ahead of the loops.
#ifdef __AVX512BF16__
template <class T>
using FactorOf = std::conditional_t<std::is_same_v<T, BF16>, BF16, float>;
#else
template <class T>
using FactorOf = float;
#endif

constexpr int Least(int a, int b) { return a < b ? a : b; }
constexpr int Most(int a, int b) { return a > b ? a : b; }

HWY_INLINE Floats Splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats Load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE Floats AsFloats(Words words) { return hn::BitCast(kFloats, words); }
HWY_INLINE Words LoadWords(const void* from) {
  return hn::LoadU(kWords, static_cast<const Word*>(from));
}
HWY_INLINE Words SplatWord(const void* from) {
  return hn::Set(kWords, *static_cast<const Word*>(from));
}
HWY_INLINE Floats Load(const BF16* from) {
  const hn::Rebind<uint16_t, FloatTag> halves;
  return AsFloats(hn::ShiftLeft<16>(hn::PromoteTo(kWords, hn::LoadU(halves, &from->bits))));
}
HWY_INLINE Floats Load(const int8_t* from) {
  const hn::Rebind<int8_t, FloatTag> codes;
  return hn::ConvertTo(kFloats, hn::PromoteTo(kInts, hn::LoadU(codes, from)));
}

// Vector `index` of the weights, keys or values at `from`. Where there are only 16 registers, the
// sums need them, so the compiler is kept from holding on to what it could load again.
template <class T>
HWY_INLINE Words LoadLanes(const T*& from, int index) {
  if constexpr (std::is_same_v<T, int8_t>) return hn::BitCast(kWords, Load(from + index * kLanes));
  if constexpr (kLanes < 16) {
    const T* same = from;
    asm volatile("" : "+r"(same));
    from = same;
  }
  return LoadWords(reinterpret_cast<const Word*>(from) + index * kLanes);
}

// Likewise for a constant.
template <Word kMask>
HWY_INLINE Words Masked(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr __v8su kMasks = __v8su{} + kMask;
  auto raw = words.raw;
  asm("vpand %1, %0, %0" : "+x"(raw) : "m"(kMasks));
  return Words{raw};
#else
  return words & hn::Set(kWords, kMask);
#endif
}

// In place, since the compiler's other forms of the instruction need a register more.
HWY_INLINE Floats AddProduct(Floats a, Floats b, Floats sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  auto raw = sum.raw;
  asm("vfmadd231ps %2, %1, %0" : "+x"(raw) : "x"(a.raw), "x"(b.raw));
  return Floats{raw};
#else
  return hn::MulAdd(a, b, sum);
#endif
}

// a . b within each word, of two signed 16-bit numbers.
HWY_INLINE Ints PairProducts(Words a, Words b) {
  Ints odd = hn::Zero(kInts);
  const Ints even = hn::ReorderWidenMulAccumulate(kInts, hn::BitCast(kShorts, a),
                                                  hn::BitCast(kShorts, b), hn::Zero(kInts), odd);
  return hn::RearrangeToOddPlusEven(even, odd);
}

#ifdef __AVX512VNNI__
// sum + factors . codes within each word, of four signed bytes and four unsigned ones.
HWY_INLINE Ints AddByteProducts(Words factors, Words codes, Ints sum) {
  return Ints{_mm512_dpbusd_epi32(sum.raw, codes.raw, factors.raw)};
}
#endif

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

// The sums of kRows rows by kVectors vectors of outputs, held in registers.
template <int kRows, int kVectors, class Sums = Floats>
struct Accumulators {
  Sums sums[kRows][kVectors];

  HWY_INLINE Accumulators() {
    Each([&](int row, int vector) { sums[row][vector] = hn::Zero(hn::DFromV<Sums>()); });
  }

  HWY_INLINE void Set(int row, int vector, Sums sum) {
#ifdef __x86_64__
    // Left to reorder the updates, the compiler runs out of registers.
    auto raw = sum.raw;
    asm volatile("" : "+v"(raw));
    sum.raw = raw;
#endif
    sums[row][vector] = sum;
  }

  // sums[row][v] = add(broadcast(row), lanes_of(v), sums[row][v]), keeping the fewer operands.
  HWY_INLINE void Update(auto broadcast, auto lanes_of, auto add) {
    if constexpr (kVectors <= kRows || kLanes == 16) {
      decltype(lanes_of(0)) lanes[kVectors];
      LONGLEAF_UNROLL
      for (int v = 0; v < kVectors; ++v) lanes[v] = lanes_of(v);
      Each([&](int row, int v) { Set(row, v, add(broadcast(row), lanes[v], sums[row][v])); });
    } else {
      LONGLEAF_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto lanes = lanes_of(v);
        LONGLEAF_UNROLL
        for (int row = 0; row < kRows; ++row) Set(row, v, add(broadcast(row), lanes, sums[row][v]));
      }
    }
  }

  // Adds the products of one lane's numbers of T. `factors_of(row)` points at as many factors.
  template <class T>
  HWY_INLINE void Add(auto factors_of, auto lanes_of) {
    if constexpr (std::is_convertible_v<decltype(factors_of(0)), const float*>) {
      const auto add = [&](int index, auto widen) {
        Update([&](int row) { return Splat(factors_of(row)[index]); },
               [&](int v) { return AsFloats(widen(lanes_of(v))); },
               [](Floats a, Floats b, Floats sum) { return AddProduct(a, b, sum); });
      };
      if constexpr (kPerLane<T> == 1) {
        add(0, [](Words number) { return number; });
      } else {
        add(0, [](Words pair) { return hn::ShiftLeft<16>(pair); });
        add(1, [](Words pair) { return Masked<0xFFFF0000>(pair); });
      }
    } else {
#ifdef __AVX512BF16__
      Update([&](int row) { return SplatWord(factors_of(row)); }, lanes_of,
             [](Words a, Words b, Floats sum) {
               return Floats{_mm512_dpbf16_ps(sum.raw, __builtin_bit_cast(__m512bh, b.raw),
                                              __builtin_bit_cast(__m512bh, a.raw))};
             });
#endif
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

template <class From, class To>
void ConvertRow(const From* from, int count, To* to) {
  if constexpr (std::is_same_v<From, To>) {
    __builtin_memcpy(to, from, count * sizeof(To));
  } else {
    for (int i = 0; i < count; i += kLanes) Store(Load(from + i), to + i);
  }
}

template <class T>
HWY_INLINE float LargestMagnitude(const T* x, int count) {
  Floats peaks = hn::Zero(kFloats);
  for (int i = 0; i < count; i += kLanes) peaks = hn::Max(peaks, hn::Abs(Load(x + i)));
  return Highest(peaks);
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

HWY_INLINE Floats Sigmoid(Floats x) {
  return Splat(1) / (Splat(1) + Exp2(hn::Min(x * Splat(-kLog2E), Splat(126))));
}

}  // namespace
}  // namespace longleaf
