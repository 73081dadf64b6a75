// Norms, rotation and the write into pages.
#pragma once

#include "kernels/cuda/kv/store.h"

namespace longleaf::cuda_kv {

struct Rotation {
  const double* frequencies = nullptr;
  int pairs = 0;
  float gain = 1;
  // [row][turning][pair]: cosine and sine.
  float2* turns = nullptr;
};

// Once on each device, before the first launch.
cudaError_t SetUpWrite(Queue queue);

cudaError_t ComputeTurns(Queue queue, const Store& store, const Rotation& rotation,
                         const Batch& batch);
cudaError_t WriteRows(Queue queue, const Store& store, const Rotation& rotation, const Batch& batch,
                      const Layer& layer, PartialSums qkv);
// Under fixed positions, gives a device page the rotated keys that WriteRows gave it.
cudaError_t RebuildNearKeys(Queue queue, const Store& store, const Rotation& rotation, int place,
                            int first_position);

}  // namespace longleaf::cuda_kv
