// The matmul for every supported card, on mma.sync. It takes any problem.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/matmul/problem.h"

namespace longleaf {

class MmaMatmul {
 public:
  static absl::StatusOr<MmaMatmul> Create(CudaDevice& device);

  void Queue(const MatmulProblem& problem);

 private:
  explicit MmaMatmul(CudaDevice& device) : device_(&device) {}

  CudaDevice* device_;
  Buffer partial_sums_;
  Buffer arrivals_;
};

}  // namespace longleaf
