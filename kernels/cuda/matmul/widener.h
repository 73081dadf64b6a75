// Turns a matrix's codes into bf16 in a scratch, for the persistent kernel. With many rows, that
// costs less than widening them again for each tile of rows. The bits are the same.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/matmul/problem.h"

namespace longleaf {

class Widener {
 public:
  // Holds the gate and up projection of an 8B model. A larger matrix goes in several passes.
  static constexpr int64_t kMostBytes = 256 << 20;

  explicit Widener(CudaDevice& device, int64_t most_bytes = kMostBytes)
      : device_(&device), most_bytes_(most_bytes) {}

  // May move the scratch, which captured work points at.
  absl::Status PrepareFor(const MatrixShape& weights);
  bool Takes(const MatmulProblem& problem) const;
  // Widens some lines at a time, and has `multiply` queue their share of the problem.
  void Queue(const MatmulProblem& problem, absl::FunctionRef<void(const MatmulProblem&)> multiply);

 private:
  CudaDevice* device_;
  int64_t most_bytes_;
  int64_t bytes_ = 0;
  Buffer scratch_;
};

}  // namespace longleaf
