// Scoring blocks by their sketches. A lane is one block, so its best key is a vertical maximum.
#pragma once

#include "kernels/cpu/vector/lanes.h"
#include "kernels/int8.h"
#include "kernels/sketch.h"

namespace longleaf {
namespace {

constexpr int kSketchKeys = kLanes == 16 ? 4 : 2;  // Scored together.
constexpr int kSketchProbes = kAccumulators / kSketchKeys;
constexpr int kMostKept = SketchLayout{kMaxHeadSize}.channels();

// A query's kept channels. They meet the keys' codes as integers, which is several times as fast
// and adds little to the codes' own error.
struct SketchProbe {
  float scale;
  float shortfall;  // What the rounding loses of the product with the middle code.
  // For each word of a key: the partners of its bytes' low halves, and then of their high halves.
  int8_t codes[kMostKept];
  float kept[kMostKept];
};
static_assert(sizeof(SketchProbe) <= kProbeBytes);

template <class F>
void MakeSketchProbe(const std::byte* query, int head_size, std::byte* out) {
  const SketchLayout layout{head_size};
  auto& probe = *reinterpret_cast<SketchProbe*>(out);
  float peak = 0;
  for (int c = 0; c < layout.channels(); ++c) {
    probe.kept[c] = static_cast<float>(reinterpret_cast<const F*>(query)[layout.Channel(c)]);
    peak = __builtin_fabsf(probe.kept[c]) > peak ? __builtin_fabsf(probe.kept[c]) : peak;
  }
  probe.scale = peak / static_cast<float>(layout.highest_query_code());
  probe.shortfall = 0;
  for (int c = 0; c < layout.channels(); ++c) {
    const int8_t code = EncodeInt8(probe.kept[c], probe.scale);
    const int nibble = SketchLayout::Shift(c) / 4;
    probe.codes[c - c % SketchLayout::kWordCodes + nibble % 2 * 4 + nibble / 2] = code;
    probe.shortfall += (probe.kept[c] - code * probe.scale) * (SketchLayout::kHighestCode / 2.0F);
  }
}

// Adds the products of a word's four codes with four signed bytes. Without VNNI they go to the two
// halves of the sum, which Joined adds.
HWY_INLINE Ints AddCodeProducts(Words factors, Words codes, Ints sum) {
#ifdef __AVX512VNNI__
  return AddByteProducts(factors, codes, sum);
#elif defined(__AVX2__)
  return Ints{_mm256_add_epi16(sum.raw, _mm256_maddubs_epi16(codes.raw, factors.raw))};
#else
  const auto a = hn::BitCast(kShorts, codes);
  const auto b = hn::BitCast(kShorts, factors);
  const auto low = (a & hn::Set(kShorts, 0xFF)) * hn::ShiftRight<8>(hn::ShiftLeft<8>(b));
  const auto high = hn::ShiftRight<8>(a) * hn::ShiftRight<8>(b);
  return hn::BitCast(kInts, hn::BitCast(kShorts, sum) + low + high);
#endif
}

// A sum takes a run of up to kRunWords of a key before it must be joined.
#ifdef __AVX512VNNI__
constexpr int kRunWords = kMostKept / SketchLayout::kWordCodes;
HWY_INLINE Ints Joined(Ints sum) { return sum; }
#else
constexpr int kRunWords = SketchLayout::kRunChannels / SketchLayout::kWordCodes;
HWY_INLINE Ints Joined(Ints sum) {
  return PairProducts(hn::BitCast(kWords, sum), hn::Set(kWords, 0x00010001));
}
#endif

// `sketches` points at the first lane within a strip, and `ahead` at the strip to prefetch.
template <class T, int kProbes, bool kManyRuns>
LONGLEAF_KERNEL void ScoreSketchLanes(const std::byte* const* first_probe, const Word* sketches,
                                      const Word* ahead, SketchLayout layout, int block, float* out,
                                      int64_t stride) {
  const SketchProbe* probes[kProbes];
  for (int p = 0; p < kProbes; ++p)
    probes[p] = reinterpret_cast<const SketchProbe*>(first_probe[p]);
  const int key_words = layout.key_words();
  Ints best[kProbes];
  for (Ints& each : best) each = hn::Set(kInts, INT32_MIN);
  for (int key = 0; key < block; key += kSketchKeys) {
    const int64_t first = layout.header_numbers() / kPerLane<T> + key * key_words;
    Accumulators<kProbes, kSketchKeys, Ints> dots;
    Accumulators<kProbes, kSketchKeys, Ints> earlier;  // The runs that have ended.
    for (int64_t word = 0; word < key_words; ++word) {
      if (kManyRuns && word > 0 && word % kRunWords == 0) {
        dots.Each([&](int p, int k) {
          earlier.sums[p][k] += Joined(dots.sums[p][k]);
          dots.sums[p][k] = hn::Zero(kInts);
        });
      }
      const auto line = [&](int k) { return (first + k * key_words + word) * kStripKeys; };
      LONGLEAF_UNROLL
      for (int k = 0; k < kSketchKeys; ++k) __builtin_prefetch(ahead + line(k), 0, 2);
      LONGLEAF_UNROLL
      for (int half = 0; half < 2; ++half) {
        dots.Update([&](int p) { return SplatWord(probes[p]->codes + 8 * word + 4 * half); },
                    [&](int k) {
                      const Word* codes = sketches + line(k);
                      return Masked<0x0F0F0F0F>(hn::ShiftRightSame(LoadLanes(codes, 0), 4 * half));
                    },
                    [](Words factors, Words codes, Ints sum) {
                      return AddCodeProducts(factors, codes, sum);
                    });
      }
    }
    dots.Each([&](int p, int k) {
      best[p] = hn::Max(best[p], earlier.sums[p][k] + Joined(dots.sums[p][k]));
    });
  }

  const auto header = [&](int number) {
    __builtin_prefetch(ahead + number / kPerLane<T> * kStripKeys, 0, 2);
    return LoadWords(sketches + number / kPerLane<T> * kStripKeys);
  };
  Accumulators<kProbes, 1> lowest;
  for (int c = 0; c < layout.channels(); c += kPerLane<T>) {
    lowest.template Add<T>([&](int p) { return probes[p]->kept + c; },
                           [&](int /*v*/) { return header(c); });
  }
  const Words step_word = header(layout.step_index());
  const Floats step = AsFloats(kPerLane<T> == 2 ? hn::ShiftLeft<16>(step_word) : step_word);
  LONGLEAF_UNROLL
  for (int p = 0; p < kProbes; ++p) {
    const Floats steps = hn::MulAdd(hn::ConvertTo(kFloats, best[p]), Splat(probes[p]->scale),
                                    Splat(probes[p]->shortfall));
    Store(hn::MulAdd(steps, step, lowest.sums[p][0]), out + p * stride);
  }
}

template <class T>
void ScoreSketches(const Scoring& scoring, int block) {
  const auto strip = [&](int s) {
    return reinterpret_cast<const Word*>(scoring.strips[Least(s, scoring.strip_count - 1)]);
  };
  constexpr bool kMayRunOver = kRunWords * SketchLayout::kWordCodes < kMostKept;
  const SketchLayout layout{scoring.channels};
  for (int s = 0; s < scoring.strip_count; ++s) {
    for (int first = 0; first < scoring.probe_count; first += kSketchProbes) {
      WithConstant<kSketchProbes>(
          Least(kSketchProbes, scoring.probe_count - first), [&](auto rows) {
            float* out = scoring.out + first * scoring.stride + s * kStripKeys;
            const auto score = layout.key_words() > kRunWords
                                   ? ScoreSketchLanes<T, rows, kMayRunOver>
                                   : ScoreSketchLanes<T, rows, false>;
            for (int lane = 0; lane < kStripKeys; lane += kLanes) {
              score(scoring.probes + first, strip(s) + lane, strip(s + 1), layout, block,
                    out + lane, scoring.stride);
            }
          });
    }
  }
}

}  // namespace
}  // namespace longleaf
