// Attention over one tile, as two small matrix products with a softmax between them.
#pragma once

#include "kernels/cpu/vector/lanes.h"

namespace longleaf {
namespace {

constexpr int kStripVectors = kStripKeys / kLanes;
constexpr int kScoreStrips = kLanes == 16 ? 4 : 1;  // Scored together.
constexpr int kScoreVectors = kScoreStrips * kStripVectors;
constexpr int kQueryRows = Most(1, kAccumulators / kScoreVectors);
constexpr int kMaxHeadSize = 128;
constexpr int kScoreStride = kTileKeys + kScoreStrips * kStripKeys;
constexpr float kNoScore = -__builtin_inff();

// Scores kScoreStrips strips, of which only `available` need exist. Meanwhile prefetches as many
// strips from `ahead`, which may be null.
template <class T, int kRows>
HWY_INLINE void ScoreStrips(const Word* const* queries, const Word* const* strips,
                            const Word* const* ahead, int available, int words, float scale,
                            float* out, int64_t stride) {
  const Word* keys[kScoreStrips];
  const Word* upcoming[kScoreStrips];
  for (int s = 0; s < kScoreStrips; ++s) {
    keys[s] = strips[Least(s, available - 1)];
    upcoming[s] = ahead != nullptr ? ahead[Least(s, available - 1)] : nullptr;
  }
  Accumulators<T, kRows, kScoreVectors> block;
  for (int word = 0; word < words; ++word) {
    if (ahead != nullptr) {
      for (const Word* strip : upcoming) __builtin_prefetch(strip + word * kStripKeys, 0, 2);
    }
    block.Add([&](int row) { return queries[row][word]; },
              [&](int v) {
                return LoadWords(keys[v / kStripVectors] + word * kStripKeys +
                                 v % kStripVectors * kLanes);
              });
  }
  block.Each([&](int row, int v) {
    Store(block.sums[row][v] * Splat(scale), out + row * stride + v * kLanes);
  });
}

template <class T>
void Score(const Word* const* queries, int count, const Word* const* strips, int strip_count,
           int words, float scale, float* out, int64_t stride) {
  for (int s = 0; s < strip_count; s += kScoreStrips) {
    const bool more = s + 2 * kScoreStrips <= strip_count;
    for (int first = 0; first < count; first += kQueryRows) {
      WithConstant<kQueryRows>(Least(kQueryRows, count - first), [&](auto rows) {
        const Word* const* ahead = more && first == 0 ? strips + s + kScoreStrips : nullptr;
        ScoreStrips<T, rows>(queries + first, strips + s, ahead, strip_count - s, words, scale,
                             out + first * stride + s * kStripKeys, stride);
      });
    }
  }
}

// Turns the scores of `keys` into weights, with zeros in the rest of `span`. Those zeros change no
// sum, so the span, which depends on the other queries, does not show in the result.
template <class T>
HWY_INLINE Normaliser Weigh(float* scores, Range keys, Range span, T* weights) {
  for (int i = span.begin; i < keys.begin; ++i) scores[i] = kNoScore;
  for (int i = keys.end; i < span.end; ++i) scores[i] = kNoScore;
  Floats peaks = Splat(kNoScore);
  for (int i = span.begin; i < span.end; i += kLanes) peaks = hn::Max(peaks, Load(scores + i));
  const Floats peak = hn::MaxOfLanes(kFloats, peaks);
  Floats sum = hn::Zero(kFloats);
  for (int i = span.begin; i < span.end; i += kLanes) {
    const Floats weight = Exp2(Load(scores + i) - peak);
    sum += weight;
    Store(weight, weights + i);
  }
  return {hn::GetLane(peak), Total(sum)};
}

template <class T, int kRows>
HWY_INLINE void SumValues(const Tile& tile, const Tile* next, Range strips,
                          const Word (*weights)[kTileKeys], int head_size,
                          float (*out)[StateFloats(kMaxHeadSize)]) {
  constexpr int kStripWords = kStripKeys / kPerWord<T>;
  for (int channel = 0; channel < head_size; channel += kScoreVectors * kLanes) {
    Accumulators<T, kRows, kScoreVectors> block;
    for (int s = strips.begin; s < strips.end; ++s) {
      const Word* upcoming = next != nullptr ? next->keys[s] : nullptr;
      _Pragma("GCC unroll 1") for (int word = 0; word < kStripWords; ++word) {
        const int offset = word * head_size + channel;
        if (upcoming != nullptr) {
          for (int i = 0; i < kScoreStrips; ++i) {
            __builtin_prefetch(upcoming + offset + i * kStripKeys, 0, 2);
          }
        }
        block.Add([&](int row) { return weights[row][s * kStripWords + word]; },
                  [&](int v) { return LoadWords(tile.values[s] + offset + v * kLanes); });
      }
    }
    block.Each([&](int row, int v) { Store(block.sums[row][v], out[row] + channel + v * kLanes); });
  }
}

// Merging into an empty state copies, so parts may be folded apart and merged later, to the same
// bits, as long as the order is kept.
HWY_INLINE void Merge(float* state, const float* other, int head_size) {
  auto& ours = *reinterpret_cast<Normaliser*>(state + head_size);
  const auto& theirs = *reinterpret_cast<const Normaliser*>(other + head_size);
  if (theirs.sum == 0) return;
  if (ours.sum == 0) {
    for (int i = 0; i < head_size; i += kLanes) Store(Load(other + i), state + i);
    ours = theirs;
    return;
  }
  const Floats peak = hn::Max(Splat(ours.peak), Splat(theirs.peak));
  const Floats our_scale = Exp2(Splat(ours.peak) - peak);
  const Floats their_scale = Exp2(Splat(theirs.peak) - peak);
  for (int i = 0; i < head_size; i += kLanes) {
    Store(hn::MulAdd(Load(state + i), our_scale, Load(other + i) * their_scale), state + i);
  }
  ours = {hn::GetLane(peak),
          ours.sum * hn::GetLane(our_scale) + theirs.sum * hn::GetLane(their_scale)};
}

// `cold`: the tile may still be in memory, so its values are fetched while its keys are scored.
template <class T, int kRows>
HWY_NOINLINE void FoldRows(const Tile& tile, bool cold, const Tile* next, const Query* queries,
                           int head_size) {
  const Word* vectors[kRows];
  Range strips{kTileStrips, 0};
  for (int row = 0; row < kRows; ++row) {
    vectors[row] = queries[row].vector;
    strips.begin = Least(strips.begin, queries[row].keys.begin / kStripKeys);
    strips.end = Most(strips.end, (queries[row].keys.end + kStripKeys - 1) / kStripKeys);
  }

  alignas(64) float scores[kRows][kScoreStride];
  const float scale = kLog2E / __builtin_sqrtf(static_cast<float>(head_size));
  for (int s = strips.begin; s < strips.end; s += kScoreStrips) {
    ScoreStrips<T, kRows>(vectors, tile.keys + s, cold ? tile.values + s : nullptr, strips.end - s,
                          head_size / kPerWord<T>, scale, scores[0] + s * kStripKeys, kScoreStride);
  }

  alignas(64) Word weights[kRows][kTileKeys];
  alignas(64) float parts[kRows][StateFloats(kMaxHeadSize)];
  const Range span{strips.begin * kStripKeys, strips.end * kStripKeys};
  for (int row = 0; row < kRows; ++row) {
    *reinterpret_cast<Normaliser*>(parts[row] + head_size) =
        Weigh(scores[row], queries[row].keys, span, reinterpret_cast<T*>(weights[row]));
  }
  SumValues<T, kRows>(tile, next, strips, weights, head_size, parts);
  for (int row = 0; row < kRows; ++row) Merge(queries[row].state, parts[row], head_size);
}

template <class T>
void Fold(const Tile& tile, const Tile* next, const Query* queries, int count, int head_size) {
  const int passes = (count + kQueryRows - 1) / kQueryRows;
  for (int pass = 0; pass < passes; ++pass) {
    const int first = count * pass / passes;
    WithConstant<kQueryRows>(count * (pass + 1) / passes - first, [&](auto rows) {
      FoldRows<T, rows>(tile, pass == 0, pass == passes - 1 ? next : nullptr, queries + first,
                        head_size);
    });
  }
}

}  // namespace
}  // namespace longleaf
