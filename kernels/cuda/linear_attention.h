#pragma once

#include <memory>

#include "kernels/cuda/device.h"
#include "kernels/linear_attention.h"

namespace longleaf {

absl::StatusOr<std::unique_ptr<LinearAttention>> CreateCudaLinearAttention(
    CudaDevice& device, const StateConfig& config);

}  // namespace longleaf
