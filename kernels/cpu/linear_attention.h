#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/linear_attention.h"

namespace longleaf {

absl::StatusOr<std::unique_ptr<LinearAttention>> CreateCpuLinearAttention(
    CpuDevice& device, const StateConfig& config);

}  // namespace longleaf
