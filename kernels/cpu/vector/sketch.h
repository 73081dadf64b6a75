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
  if constexpr (kPerWord<T> == 2) {
    const Words pair = hn::ShiftRightSame(codes, 4 * index) & hn::Set(kWords, 0x000F000F);
    return pair | hn::Set(kWords, kBase << 16 | kBase);
  } else {
    const Words code = hn::ShiftRightSame(codes, SketchLayout::Shift(index)) & hn::Set(kWords, 15);
    return hn::ShiftLeft<16>(code | hn::Set(kWords, kBase));
  }
}

// `sketches` points at the first lane within a strip, and `ahead` at the strip to prefetch.
template <class T, int kProbes>
HWY_NOINLINE void ScoreSketchLanes(const Word* const* probes, const Word* sketches,
                                   const Word* ahead, SketchLayout layout, int block, float* out,
                                   int64_t stride) {
  constexpr int kDecodedWords = SketchLayout::kWordCodes / kPerWord<T>;
  const auto line = [&](int word) {
    __builtin_prefetch(ahead + word * kStripKeys, 0, 2);
    return LoadWords(sketches + word * kStripKeys);
  };
  // The products with the lowest values, and with a code of 0 in every channel.
  Accumulators<T, kProbes, 2> base;
  for (int word = 0; word < layout.channels() / kPerWord<T>; ++word) {
    base.Add([&](int probe) { return probes[probe][word]; },
             [&](int v) { return v == 0 ? line(word) : Decode<T>(hn::Zero(kWords), 0); });
  }

  Floats best[kProbes];
  for (Floats& each : best) each = Splat(-__builtin_inff());
  for (int key = 0; key < block; key += kSketchKeys) {
    const int first = layout.header_numbers() / kPerWord<T> + key * layout.key_words();
    Accumulators<T, kProbes, kSketchKeys> dots;
    for (int word = 0; word < layout.key_words(); ++word) {
      Words codes[kSketchKeys];
      LONGLEAF_UNROLL
      for (int k = 0; k < kSketchKeys; ++k) codes[k] = line(first + k * layout.key_words() + word);
      LONGLEAF_UNROLL
      for (int index = 0; index < kDecodedWords; ++index) {
        dots.Add([&](int probe) { return probes[probe][word * kDecodedWords + index]; },
                 [&](int k) { return Decode<T>(codes[k], index); });
      }
    }
    dots.Each([&](int probe, int k) { best[probe] = hn::Max(best[probe], dots.sums[probe][k]); });
  }

  const Words step_word = line(layout.step_index() / kPerWord<T>);
  const Floats step = hn::BitCast(kFloats, hn::ShiftLeft < kPerWord<T> == 2 ? 16 : 0 > (step_word));
  LONGLEAF_UNROLL
  for (int probe = 0; probe < kProbes; ++probe) {
    Store(hn::MulAdd(best[probe] - base.sums[probe][1], step, base.sums[probe][0]),
          out + probe * stride);
  }
}

template <class T>
void ScoreSketches(const Word* const* probes, int count, const Word* const* strips, int strip_count,
                   int head_size, int block, float* out, int64_t stride) {
  for (int s = 0; s < strip_count; ++s) {
    const Word* ahead = strips[Least(s + 1, strip_count - 1)];
    for (int first = 0; first < count; first += kSketchProbes) {
      WithConstant<kSketchProbes>(Least(kSketchProbes, count - first), [&](auto rows) {
        for (int lane = 0; lane < kStripKeys; lane += kLanes) {
          ScoreSketchLanes<T, rows>(probes + first, strips[s] + lane, ahead, {head_size}, block,
                                    out + first * stride + s * kStripKeys + lane, stride);
        }
      });
    }
  }
}

}  // namespace
}  // namespace longleaf
