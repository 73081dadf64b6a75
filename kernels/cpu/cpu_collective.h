#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/collective.h"

namespace longleaf {

// Shared memory if every rank turns out to be able to map it, and otherwise Gloo. Ops block, and
// AllReduce adds in rank order.
absl::StatusOr<std::unique_ptr<Collective>> ConnectCpuRanks(const GroupOptions& options);

}  // namespace longleaf
