// Attention over the keys that a row's position alone decides: all of them, or its window and,
// with a selector, the sinks and the unsealed rest.
#pragma once

#include "kernels/cuda/kv/plan.h"

namespace longleaf::cuda_kv {

// Once on each device, before the first launch.
cudaError_t SetUpAttention(PlaneFormat format);

// Floats in which the resident blocks keep their totals between splits.
int64_t ParkingSize(PlaneFormat format, int multiprocessors);

// With a selector it also leaves the log-sums, for the retrieved blocks to be joined with.
cudaError_t AttendPlanned(Queue queue, const Store& store, const Plan& plan, Scratch scratch,
                          float* parking, const Batch& batch, const AttentionLayer& layer,
                          Tensor out);

}  // namespace longleaf::cuda_kv
