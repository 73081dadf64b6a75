#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/device.h"
#include "kernels/paged_kv.h"

namespace longleaf {

// The store's work queues on the device's stream, and its failures are kept in the device's status.
absl::StatusOr<std::unique_ptr<PagedKv>> CreateCudaKv(CudaDevice& device, const KvConfig& config);

}  // namespace longleaf
