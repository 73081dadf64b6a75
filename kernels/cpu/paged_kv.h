#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/paged_kv.h"

namespace longleaf {

absl::StatusOr<std::unique_ptr<PagedKv>> CreateCpuKv(CpuDevice& device, const KvConfig& config);

}  // namespace longleaf
