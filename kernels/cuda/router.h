// Chooses the rows' experts and groups the choices, in one kernel.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace longleaf {

class CudaRouter {
 public:
  static absl::StatusOr<CudaRouter> Create(CudaDevice& device);

  // As Backend::Route.
  void Queue(const Row* rows, Tensor logits, const Routing& routing, RouterTerms terms,
             const Routes& routes);

 private:
  CudaRouter(CudaDevice& device, Buffer arrivals)
      : device_(&device), arrivals_(std::move(arrivals)) {}

  CudaDevice* device_;
  Buffer arrivals_;
};

}  // namespace longleaf
