// Weights on the device are bf16 and row-major, with a float32 bias.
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

absl::StatusOr<Matrix> UploadMatrix(CudaDevice& device, const MatrixSource& source);

}  // namespace longleaf
