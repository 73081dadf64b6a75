// What this process may use of the machine: its cgroup's limits count as well as the hardware's.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace longleaf {

int64_t AvailableMemory();

// Zeroed memory on huge pages, taken from the system only when first touched.
absl::StatusOr<Buffer> MapMemory(int64_t bytes);

}  // namespace longleaf
