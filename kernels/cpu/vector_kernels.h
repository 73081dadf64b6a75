// The CPU's inner loops, compiled once for each instruction set and number type.
//
// Operands are laid out in 32-bit words: two bf16 numbers or one float32. A vector lane is always
// one output, summed over words in ascending order, so that nothing depends on how many rows are
// computed together.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/tensor.h"

namespace longleaf {

using Word = uint32_t;

// A panel of weights is [word][kPanelOutputs]. A gated one has 16 gates and then their 16 ups.
inline constexpr int kPanelOutputs = 32;

struct Product {
  Tensor x;
  const Word* panels = nullptr;
  const float* bias = nullptr;  // Null, or padded to whole panels.
  bool gated = false;
  Tensor out;
};

// A strip of keys is [word of the head][kStripKeys]; one of values is [word of keys][channel].
inline constexpr int kStripKeys = 16;
inline constexpr int kTileStrips = 16;
inline constexpr int kTileKeys = kTileStrips * kStripKeys;

// The keys that one softmax covers before it is merged with the rest.
struct Tile {
  const Word* keys[kTileStrips] = {};
  const Word* values[kTileStrips] = {};
};

// An attention in progress is head_size weighted sums and then a Normaliser.
struct Normaliser {
  float peak;  // The highest score, in units of log 2.
  float sum;   // Of 2^(score - peak); 0 before the first key.
};
inline constexpr int StateFloats(int head_size) { return head_size + 16; }

struct Query {
  const Word* vector = nullptr;
  Range keys;  // Of the tile; not empty.
  float* state = nullptr;
};

struct VectorKernels {
  // Computes the outputs of some panels, for all rows.
  void (*multiply)(const Product& product, Range panels);
  // residual += delta unless that is null; then out = RmsNorm(residual) * gain, in the operand
  // type. `count` is a multiple of 16, here and in `narrow`.
  void (*add_and_norm)(float* residual, const float* delta, const float* gain, float epsilon,
                       int count, void* out);
  // out = from * factor, in the operand type.
  void (*narrow)(const float* from, float factor, int count, void* out);
  // In place, x = RmsNorm(x) * gain.
  void (*norm)(float* x, const float* gain, float epsilon, int count);
  // `angles` has `half` cosines and then as many sines.
  void (*rotate)(const float* x, const float* angles, int half, int head_size, void* out);

  // Every strip that a query's range touches must be readable, with finite values. `next` may be
  // null, and is only prefetched.
  void (*fold)(const Tile& tile, const Tile* next, const Query* queries, int count, int head_size);
  void (*merge)(float* state, const float* other, int head_size);
  // out[q * stride + 16 * s + i] = scale * queries[q] . key i of strips[s]. May write up to three
  // strips past the last.
  void (*score)(const Word* const* queries, int count, const Word* const* strips, int strip_count,
                int words, float scale, float* out, int64_t stride);
  // The same for strips of sketches: a probe has a query's kept channels, and a block's score is
  // that of its best key.
  void (*score_sketches)(const Word* const* probes, int count, const Word* const* strips,
                         int strip_count, int head_size, int block, float* out, int64_t stride);

  // Ignores NaN.
  float (*peak)(const float* x, int count);
  // out = 2^((x - shift) * scale), for arguments of 0 or less, and returns the sum.
  float (*exponentiate)(const float* x, float shift, float scale, int count, float* out);
  // sum += x * factor.
  void (*add_scaled)(const float* x, float factor, int count, float* sum);
  // The first index from `from` on whose number exceeds `bar`, or `count`.
  int (*find_above)(const float* x, int from, int count, float bar);
};

inline constexpr float kLog2E = 1.44269504F;

const VectorKernels& Avx512Bf16Kernels(DType type);
const VectorKernels& Avx2Kernels(DType type);
const VectorKernels& PortableKernels(DType type);

}  // namespace longleaf
