// Every matmul of the CUDA back end, each sent to the kernel that is fastest for it.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/matmul/cublas.h"
#include "kernels/cuda/matmul/mma.h"
#include "kernels/cuda/matmul/persistent.h"
#include "kernels/cuda/matmul/ring.h"
#include "kernels/cuda/matmul/widener.h"

namespace longleaf {

// The functions are Backend's. All kernels but cuBLASLt's give the same bits (see problem.h).
class CudaMatmul {
 public:
  // If `exact`, it does without cuBLASLt.
  static absl::StatusOr<CudaMatmul> Create(CudaDevice& device, bool exact);

  // Both may move scratch that captured work points at.
  absl::StatusOr<Matrix> LoadMatrix(const MatrixSource& source);
  absl::Status Reserve(const WorkLimits& limits);

  void Multiply(Tensor x, const Matrix& weights, Tensor out);
  PartialSums MultiplyInParts(Tensor x, const Matrix& weights, Tensor out);
  void MultiplyRouted(Tensor x, const Matrix& weights, const Routes& routes, Tensor out);

 private:
  CudaMatmul(CudaDevice& device, MmaMatmul mma) : device_(&device), mma_(std::move(mma)) {}

  // With `reader_adds`, the result may be in parts.
  PartialSums QueueDense(Tensor x, const Matrix& weights, Tensor out, bool reader_adds);
  bool QueueOnCublas(Tensor x, const Matrix& weights, Tensor out);
  void QueueTiles(const MatmulProblem& problem);

  CudaDevice* device_;
  MmaMatmul mma_;
  std::optional<RingMatmul> ring_;  // This and the next two exist on Hopper, whether used or not.
  std::optional<PersistentMatmul> persistent_;
  std::optional<Widener> widener_;
  std::unique_ptr<CublasMatmul> cublas_;  // Null when exact.
  Buffer pairs_;                          // cuBLASLt's results, before the gate.
  int64_t pair_count_ = 0;
};

}  // namespace longleaf
