// Weights on the device are bf16 or codes, line after line and expert after expert. Each line has a
// float32 bias and scale, if the matrix has them.
//
// A checkpoint's codes are *widened*: the tensor cores get bf16(code * bf16(scale)), where the
// scale is the group's times the row's. The line's own scale is then a power of two, which changes
// no rounding. It is there only if a scale is too large to be stored; see ScaleExponent.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace longleaf {

// A gated matrix alternates runs of this many rows of the gate and of the up projection, the last
// pair padded with zeros. A tensor-core fragment then gives both halves of a pair to one thread.
inline constexpr int kGateRun = 8;

inline int GatedRows(int outputs) { return 2 * RoundUp(outputs, kGateRun); }

// The rows of weights that one expert has.
inline int CountLines(const MatrixShape& shape) {
  return shape.gating ? GatedRows(shape.outputs) : shape.outputs;
}

// A line is a whole number of pieces, of 16 bytes each.
inline int LineBytes(const MatrixShape& shape) {
  return RoundUp(shape.inputs * shape.format.Bits(DType::kBF16) / 8, 16);
}

// Where a line keeps an input's code. Within a piece, the codes that a lane gives to the tensor
// cores share a word, and the two that share a register lie 16 bits apart.
LONGLEAF_SHARED constexpr int PlaceOfCode(int input, int bits = 8) {
  const int pairs = 16 / bits;  // In a word.
  return input / (8 * pairs) * (8 * pairs) + input % 8 * pairs + input / 8 % pairs;
}

constexpr bool IsWidened(Element element) {
  return element != Element::kFloat && element != Element::kInt8;
}

// A small float's bits, put in bf16's places, are its value over two to this power. So scales are
// stored times that power.
constexpr int ScaleExponent(Element element) {
  return element == Element::kE4M3 ? 120 : element == Element::kE2M1 ? 126 : 0;
}

// Of the scales of widened codes, in Matrix::group_scales. They go by expert, by span of inputs and
// by run of 16 lines. Word i of a run has the scales of its lines i and i + 8, which one thread
// widens. If there are zero points, eight more words hold 128 plus those. All are bf16.
struct ScaleLayout {
  static constexpr int kRunLines = 16;
  static constexpr int kScaleWords = kRunLines / 2;
  static constexpr int kLongestSpan = 128;
  static constexpr int kZeroPointBias = 128;

  static ScaleLayout Of(const MatrixShape& shape);

  LONGLEAF_SHARED int span() const { return 1 << span_shift; }
  LONGLEAF_SHARED int span_words() const { return runs * run_words; }
  // Where the words of a line's run begin.
  LONGLEAF_SHARED int64_t RunOf(int expert, int line, int input) const {
    return (int64_t{expert} * spans + (input >> span_shift)) * span_words() +
           line / kRunLines * run_words;
  }

  int span_shift;  // A span has 16, 32, 64 or 128 inputs, all of one group.
  int spans;
  int runs;
  int run_words;
};

absl::StatusOr<Matrix> UploadMatrix(CudaDevice& device, const MatrixSource& source);

}  // namespace longleaf
