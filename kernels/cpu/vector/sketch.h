// Scoring blocks by their sketches. A lane is one block, so its best key is a vertical maximum.
#pragma once

#include "kernels/cpu/vector/lanes.h"
#include "kernels/sketch.h"

namespace longleaf {
namespace {

constexpr int kSketchKeys = kLanes == 16 ? 4 : 2;  // Scored together.
constexpr int kSketchProbes = kAccumulators / (kSketchKeys + 1);

// Word `index` of the numbers that a word of codes stands for, each plus kCodeOffset.
template <class T>
HWY_INLINE Words Decode(Words codes, int index) {
  constexpr Word kBase = SketchLayout::kCodeBase;
  if constexpr (kPerLane<T> == 2) {
    const Words pair = hn::ShiftRightSame(codes, 4 * index) & hn::Set(kWords, 0x000F000F);
    return pair | hn::Set(kWords, kBase << 16 | kBase);
  } else {
    const int shift = SketchLayout::Shift(index) - 16;
    const Words moved =
        shift < 0 ? hn::ShiftLeftSame(codes, -shift) : hn::ShiftRightSame(codes, shift);
    return (moved & hn::Set(kWords, 15 << 16)) | hn::Set(kWords, kBase << 16);
  }
}

// `sketches` points at the first lane within a strip, and `ahead` at the strip to prefetch.
template <class T, class F, int kProbes>
LONGLEAF_KERNEL void ScoreSketchLanes(const std::byte* const* probes, const Word* sketches,
                                      const Word* ahead, SketchLayout layout, int block, float* out,
                                      int64_t stride) {
  // Float factors meet one decoded number at a time.
  constexpr int kDecodedWords = SketchLayout::kWordCodes / kPerLane<F>;
  const auto factors = [&](int probe) { return reinterpret_cast<const F*>(probes[probe]); };
  const auto line = [&](int word) {
    __builtin_prefetch(ahead + word * kStripKeys, 0, 2);
    return LoadWords(sketches + word * kStripKeys);
  };
  // The products with the lowest values, and with a code of 0 in every channel.
  Accumulators<kProbes, 2> base;
  for (int word = 0; word < layout.channels() / kPerLane<T>; ++word) {
    base.template Add<T>(
        [&](int probe) { return factors(probe) + word * kPerLane<T>; },
        [&](int v) { return v == 0 ? line(word) : Decode<T>(hn::Zero(kWords), 0); });
  }

  Floats best[kProbes];
  for (Floats& each : best) each = Splat(-__builtin_inff());
  for (int key = 0; key < block; key += kSketchKeys) {
    const int first = layout.header_numbers() / kPerLane<T> + key * layout.key_words();
    Accumulators<kProbes, kSketchKeys> dots;
    for (int word = 0; word < layout.key_words(); ++word) {
      Words codes[kSketchKeys];
      LONGLEAF_UNROLL
      for (int k = 0; k < kSketchKeys; ++k) codes[k] = line(first + k * layout.key_words() + word);
      LONGLEAF_UNROLL
      for (int index = 0; index < kDecodedWords; ++index) {
        const int channel = word * SketchLayout::kWordCodes + index * kPerLane<F>;
        dots.template Add<F>([&](int probe) { return factors(probe) + channel; },
                             [&](int k) { return Decode<F>(codes[k], index); });
      }
    }
    dots.Each([&](int probe, int k) { best[probe] = hn::Max(best[probe], dots.sums[probe][k]); });
  }

  const Words step_word = line(layout.step_index() / kPerLane<T>);
  const Floats step = AsFloats(kPerLane<T> == 2 ? hn::ShiftLeft<16>(step_word) : step_word);
  LONGLEAF_UNROLL
  for (int probe = 0; probe < kProbes; ++probe) {
    Store(hn::MulAdd(best[probe] - base.sums[probe][1], step, base.sums[probe][0]),
          out + probe * stride);
  }
}

template <class T, class F>
void ScoreSketches(const Scoring& scoring, int block) {
  const auto strip = [&](int s) {
    return reinterpret_cast<const Word*>(scoring.strips[Least(s, scoring.strip_count - 1)]);
  };
  for (int s = 0; s < scoring.strip_count; ++s) {
    for (int first = 0; first < scoring.probe_count; first += kSketchProbes) {
      WithConstant<kSketchProbes>(
          Least(kSketchProbes, scoring.probe_count - first), [&](auto rows) {
            float* out = scoring.out + first * scoring.stride + s * kStripKeys;
            for (int lane = 0; lane < kStripKeys; lane += kLanes) {
              ScoreSketchLanes<T, F, rows>(scoring.probes + first, strip(s) + lane, strip(s + 1),
                                           {scoring.channels}, block, out + lane, scoring.stride);
            }
          });
    }
  }
}

}  // namespace
}  // namespace longleaf
