// The CUDA back end. A binary links one definition: the real one, that of a build without the
// toolkit, or the tests' emulated one.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace longleaf {

// At least 1; otherwise the error says why no GPU can be used.
absl::StatusOr<int> CountCudaDevices();

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(const BackendOptions& options);

}  // namespace longleaf
