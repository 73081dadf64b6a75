// Matrix products over panels of weights.
#pragma once

#include "kernels/cpu/vector/lanes.h"

namespace longleaf {
namespace {

constexpr int kProductRows = kAccumulators / 2;
constexpr int kPanelLineBytes = kPanelOutputs * sizeof(Word);
// Far enough ahead to cover the memory's latency, and near enough to stay in the first cache.
constexpr int kStreamAheadBytes = 4096;

// Where to prefetch, and how far to move on for each word.
struct Lookahead {
  const char* address;
  int step;
};

// kStreaming: the panel is read only once, so memory sets the pace.
template <class T, int kRows, bool kStreaming>
HWY_NOINLINE void MultiplyPanel(const Word* x, int64_t stride, const Word* panel, int words,
                                Lookahead ahead, float (*sums)[kPanelOutputs]) {
  constexpr int kVectors = Least(kPanelOutputs / kLanes, kRows <= 2 ? 4 : 2);
  for (int column = 0; column < kPanelOutputs; column += kVectors * kLanes) {
    Accumulators<T, kRows, kVectors> block;
    const char* prefetch = ahead.address;
    const Word* line = panel + column;
    for (const Word* word = x; word < x + words; ++word, line += kPanelOutputs) {
      __builtin_prefetch(prefetch, 0, kStreaming ? 3 : 2);
      if (kStreaming) __builtin_prefetch(prefetch + 64, 0, 3);
      prefetch += kStreaming ? kPanelLineBytes : ahead.step;
      block.Add([&](int row) { return word[row * stride]; },
                [&](int vector) { return LoadWords(line + vector * kLanes); });
    }
    block.Each([&](int row, int v) { Store(block.sums[row][v], sums[row] + column + v * kLanes); });
  }
}

template <class T>
HWY_INLINE void StoreGated(const float* sums, T* out) {
  for (int i = 0; i < kPanelOutputs / 2; i += kLanes) {
    const Floats gate = Load(sums + i);
    const Floats decay = Exp2(hn::Min(gate * Splat(-kLog2E), Splat(126)));
    Store(gate / (Splat(1) + decay) * Load(sums + kPanelOutputs / 2 + i), out + i);
  }
}

HWY_INLINE void StoreBiased(const float* sums, const float* bias, float* out) {
  for (int i = 0; i < kPanelOutputs; i += kLanes) {
    Store(bias != nullptr ? Load(sums + i) + Load(bias + i) : Load(sums + i), out + i);
  }
}

template <class T>
HWY_INLINE void StorePanelRow(const Product& product, int panel, int row, const float* sums) {
  const int width = product.gated ? kPanelOutputs / 2 : kPanelOutputs;
  const int size = product.gated ? sizeof(T) : sizeof(float);
  const int columns = Least(width, product.out.columns - panel * width);
  std::byte* out = product.out.data + (row * product.out.stride + int64_t{panel} * width) * size;

  alignas(64) std::byte spare[kPanelLineBytes];
  void* whole = columns == width ? out : spare;
  if (product.gated) {
    StoreGated(sums, static_cast<T*>(whole));
  } else {
    const float* bias = product.bias != nullptr ? product.bias + panel * width : nullptr;
    StoreBiased(sums, bias, static_cast<float*>(whole));
  }
  if (columns < width) __builtin_memcpy(out, spare, columns * size);
}

template <class T>
void Multiply(const Product& product, Range panels) {
  const int rows = product.x.rows;
  const int words = product.x.columns / kPerWord<T>;
  const int64_t stride = product.x.stride / kPerWord<T>;
  const int passes = (rows + kProductRows - 1) / kProductRows;
  const int step = (kPanelLineBytes + passes - 1) / passes;
  alignas(64) float sums[kProductRows][kPanelOutputs];

  for (int p = panels.begin; p < panels.end; ++p) {
    const Word* panel = product.panels + int64_t{p} * words * kPanelOutputs;
    const char* bytes = reinterpret_cast<const char*>(panel);
    for (int pass = 0; pass < passes; ++pass) {
      const int first = rows * pass / passes;
      const int count = rows * (pass + 1) / passes - first;
      const Word* x = reinterpret_cast<const Word*>(product.x.data) + first * stride;
      WithConstant<kProductRows>(count, [&](auto constant) {
        if (passes == 1) {
          MultiplyPanel<T, constant, true>(x, stride, panel, words, {bytes + kStreamAheadBytes},
                                           sums);
        } else if constexpr (constant >= kProductRows / 2) {
          // Each pass over this panel fetches its share of the next one.
          const Lookahead ahead{bytes + int64_t{words} * (kPanelLineBytes + pass * step), step};
          MultiplyPanel<T, constant, false>(x, stride, panel, words, ahead, sums);
        }
      });
      for (int row = 0; row < count; ++row) StorePanelRow<T>(product, p, first + row, sums[row]);
    }
  }
}

}  // namespace
}  // namespace longleaf
