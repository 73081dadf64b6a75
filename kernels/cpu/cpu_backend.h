#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace longleaf {

// The kernel paths that this processor can run, best first.
std::vector<std::string> CpuKernelPaths();

// The cores that this process may use, given its affinity and its cgroup's limit.
int AvailableCores();

absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const BackendOptions& options);

}  // namespace longleaf
