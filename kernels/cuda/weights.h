// Weights on the device are bf16 or codes, row-major, expert after expert. Scales and biases are
// float32.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace longleaf {

// A gated matrix alternates runs of this many rows of the gate and of the up projection, the last
// pair padded with zeros. A tensor-core fragment then gives both halves of a pair to one thread.
inline constexpr int kGateRun = 8;

inline int GatedRows(int outputs) { return 2 * RoundUp(outputs, kGateRun); }

// Where a row keeps an input's code. Within each 16, the four that a lane gives to a tensor core
// share a word, and the two that share a register are in bytes 0 and 2, or 1 and 3.
LONGLEAF_SHARED constexpr int PlaceOfCode(int input) {
  return input / 16 * 16 + input % 8 * 2 + input / 8 % 2;
}

// The rows of weights that one expert has.
inline int CountLines(const MatrixShape& shape) {
  return shape.gating ? GatedRows(shape.outputs) : shape.outputs;
}

absl::StatusOr<Matrix> UploadMatrix(CudaDevice& device, const MatrixSource& source);

}  // namespace longleaf
