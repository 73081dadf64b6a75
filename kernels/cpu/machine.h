// What this process may use of the machine: its cgroup's limits count as well as the hardware's.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "kernels/matrix.h"

namespace longleaf {

int64_t AvailableMemory();
// Of one core.
int64_t SecondCacheBytes();

// Zeroed memory on huge pages, taken from the system only when first touched.
absl::StatusOr<Buffer> MapMemory(int64_t bytes);

}  // namespace longleaf
