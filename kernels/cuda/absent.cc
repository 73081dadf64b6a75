// Stands in for the back end where the CUDA toolkit was not found.
#include "kernels/cuda/cuda_backend.h"

namespace longleaf {

absl::StatusOr<int> CountCudaDevices() {
  return absl::FailedPreconditionError(
      "this binary was built without CUDA; rebuild with the CUDA toolkit, or use --device cpu");
}

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(const BackendOptions& /*options*/) {
  return CountCudaDevices().status();
}

}  // namespace longleaf
