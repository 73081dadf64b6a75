// A tensor-core matmul whose result for a row and an output depends on nothing else.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace longleaf {

// The inputs are cut into at most four parts, by their count alone. A part is summed from zero, 16
// inputs at a time and in order; then the parts are added in order; last come the scale and the
// bias. Every tile shape keeps to that, whether one block sums all the parts or each has its own
// block.
class MmaMatmul {
 public:
  static absl::StatusOr<MmaMatmul> Create(CudaDevice& device);

  // As Backend::MultiplyRouted, or as Multiply if `routes` is empty. `out` has rows and columns.
  void Queue(Tensor x, const Matrix& weights, const Routes& routes, Tensor out);

 private:
  explicit MmaMatmul(CudaDevice& device) : device_(&device) {}

  CudaDevice* device_;
  Buffer partial_sums_;
  Buffer arrivals_;
};

}  // namespace longleaf
