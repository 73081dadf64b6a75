// Collectives over NCCL, with one GPU for each rank.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/collective.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/graphs.h"

namespace longleaf {

// A group of one needs no NCCL. A larger one becomes the device's watch while it lives.
absl::StatusOr<std::unique_ptr<Collective>> ConnectCudaRanks(CudaDevice& device, GraphCache& graphs,
                                                             const GroupOptions& options);

}  // namespace longleaf
