// Matmuls by cuBLASLt, whose order of summation may change with any of the shapes.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace longleaf {

class CublasMatmul {
 public:
  static absl::StatusOr<std::unique_ptr<CublasMatmul>> Create(CudaDevice& device);
  ~CublasMatmul();

  // out = x * weights^T + bias, with a row of `weights` for each column of `out`, which is float32
  // or bf16. Nothing is empty. Returns false if the library has no kernel for these shapes.
  bool Queue(Tensor x, const Matrix& weights, Tensor out);

 private:
  struct State;
  explicit CublasMatmul(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace longleaf
