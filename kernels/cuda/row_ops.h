// Ops that treat each row alone, as kernels/backend.h defines them. Each queues one kernel.
#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace longleaf {

void QueueEmbed(CudaDevice& device, const Row* rows, const Matrix& table, int first_token,
                Tensor out);
void QueueAddAndNorm(CudaDevice& device, Tensor residual, Tensor delta, const float* gain,
                     float epsilon, Tensor x);
void QueuePickRows(CudaDevice& device, Tensor from, const int32_t* picks, Tensor to);
void QueueSumRouted(CudaDevice& device, Tensor parts, const Routes& routes, Tensor out);
// `pairs` is the bf16 product with a gated matrix, in the order of its rows.
void QueueGate(CudaDevice& device, Tensor pairs, const Gating& gating, Tensor out);

}  // namespace longleaf
