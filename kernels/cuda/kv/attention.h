// Attention over the keys that a row's position alone decides: all of them, or its window, any
// sinks and, with a selector, the unsealed rest.
#pragma once

#include <optional>

#include "kernels/cuda/kv/plan.h"
#include "kernels/cuda/kv/prefill.h"

namespace longleaf::cuda_kv {

struct Attention {
  Plan plan;
  float* parking = nullptr;            // For the mma.sync kernels' totals between parts.
  std::optional<PrefillMaps> prefill;  // If there are Hopper tasks.
};

// Once on each device, before the first launch.
cudaError_t SetUpAttention(Queue queue, PlaneFormat format);

// In floats.
int64_t ParkingSize(PlaneFormat format, int multiprocessors);

// With a selector it also leaves the log-sums, for the retrieved blocks to be joined with.
cudaError_t AttendPlanned(Queue queue, const Store& store, const Attention& attention,
                          Scratch scratch, const Batch& batch, const AttentionLayer& layer,
                          Tensor out);

}  // namespace longleaf::cuda_kv
