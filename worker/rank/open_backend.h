#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/options.h"

namespace longleaf {

// Logs which device it chose, and why.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const WorkerOptions& options);

}  // namespace longleaf
